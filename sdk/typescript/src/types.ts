/** What calls take and return. */

/** A usrun server at `https://HOST:PORT` or `unix:PATH`. */
export interface Server {
  url: string;
  token: string;
  /** Holds the authorities to trust in place of the usual ones. */
  caFile?: string;
}

/** Bounds on all of a sandbox's processes together. Sizes are in bytes. */
export interface Limits {
  memory?: number;
  pids?: number;
  cpus?: number;
  disk?: number;
}

/** The fields of `POST /v1/sandboxes`. */
export interface SandboxOptions {
  /** By default that of `serverFromEnv`, or else one on this machine. */
  server?: Server;
  name?: string;
  project?: string;
  template?: string;
  image?: string;
  /** A login at the image's registry. The server does not keep it. */
  registryAuth?: { username: string; password: string };
  env?: Record<string, string>;
  allowNet?: string[];
  denyNet?: string[];
  limits?: Limits;
}

/** A list of arguments, or a string for `/bin/sh`. */
export type Args = string | string[];

export interface CommandOptions {
  env?: Record<string, string>;
  cwd?: string;
  /** `USER[:GROUP]`, by default root. */
  user?: string;
  /** By default an hour. */
  timeoutSeconds?: number;
}

export interface RunOptions extends CommandOptions {
  stdin?: string;
  /** Of a long stream, this many bytes of its start are kept. */
  head?: number;
  /** And this many of its end, after a mark. Together they may have 1 MiB. */
  tail?: number;
  /** Kills the command. */
  signal?: AbortSignal;
}

export interface StartOptions extends CommandOptions {
  openStdin?: boolean;
  /** Otherwise it blocks once 1 MiB of output is unread. */
  dropOutput?: boolean;
}

export interface TerminalOptions extends CommandOptions {
  /** By default a shell. */
  args?: Args;
  rows?: number;
  columns?: number;
}

/** How a command ended. */
export interface Exit {
  /** As a shell gives it, so 128 + N after signal N. Null if it could not be started at all. */
  exitCode: number | null;
  killedBy: "timeout" | "memory" | "disk" | "request" | "stop" | null;
  /** Why it never started, or why the sandbox ended under it. */
  error: string | null;
}

export interface Result extends Exit {
  stdout: string;
  stderr: string;
  truncated: boolean;
}

/** A piece of a command's output. A `gap` stands for output that was dropped. */
export interface Chunk {
  stream: "stdout" | "stderr" | "gap";
  data: Buffer;
}

/** Times are as in RFC 3339, here and below. */
export interface SandboxInfo {
  name: string;
  url: string;
  state: "running" | "stopped";
  project: string | null;
  image: string | null;
  workdir: string;
  limitsReached: string[];
  created: string;
}

export interface Entry {
  name: string;
  kind: "file" | "directory" | "symlink" | "other";
  size: number;
  /** In octal. */
  mode: string;
  modified: string;
  target: string | null;
}

/** A changed path of the project. */
export interface Change {
  path: string;
  status: "added" | "modified" | "deleted" | "type_changed" | "renamed";
  from: string | null;
  /** Why a plain commit leaves it. */
  hold: string | null;
  mark: string | null;
}

export interface Commit {
  applied: Change[];
  remaining: Change[];
  gitRemarks: { gitDir: string; kind: string; text: string }[];
}

export interface Checkpoint {
  id: number;
  name: string | null;
  time: string;
}

export interface Rewind {
  to: number;
  /** The checkpoint that has the project as it was before. */
  undo: number;
  files: number;
}
