import { mkdir, readdir } from "node:fs/promises";
import { type Duplex, Readable } from "node:stream";
import { buffer } from "node:stream/consumers";
import { pipeline } from "node:stream/promises";

import { create as pack, extract } from "tar";

import { UsrunError } from "./errors.js";
import { Client, type Request } from "./http.js";
import { localServer, serverFromEnv } from "./server.js";
import { Command, type Ending, type Forward, forward, Terminal, toExit, Tunnel } from "./streams.js";
import type * as types from "./types.js";

const SANDBOXES = "/v1/sandboxes";
const HALF_OF_OUTPUT = 1 << 19;
const SHELL = "command -v bash > /dev/null && exec bash || exec sh";

function command(args: types.Args, { env, cwd, user, timeoutSeconds }: types.CommandOptions) {
  const list = typeof args === "string" ? ["/bin/sh", "-c", args] : args;
  return { args: list, env, cwd, user, timeout_seconds: timeoutSeconds };
}

async function* bounded(pieces: AsyncIterable<Buffer>, path: string, limit: number) {
  let size = 0;
  for await (const piece of pieces) {
    size += piece.length;
    if (size > limit) throw new UsrunError(`${path} is over ${limit} bytes`, "too_large");
    yield piece;
  }
}

/** A sandbox. A relative path starts at its project, `/workspace`. */
export class Sandbox implements AsyncDisposable {
  readonly name: string;
  readonly #client: Client;
  readonly #url: string;
  #isOwned: boolean;

  private constructor(client: Client, { name, url }: types.SandboxInfo, isOwned: boolean) {
    this.name = name;
    this.#client = client;
    this.#url = url;
    this.#isOwned = isOwned;
  }

  static async #open(server: types.Server, url: string, json?: object): Promise<Sandbox> {
    const client = new Client(server);
    const info = await client.call<types.SandboxInfo>(json ? "POST" : "GET", url, { json });
    return new Sandbox(client, info, json !== undefined);
  }

  static async create(options: types.SandboxOptions = {}): Promise<Sandbox> {
    const { server = serverFromEnv(), registryAuth, allowNet, denyNet, ...rest } = options;
    const json = { ...rest, registry_auth: registryAuth, allow_net: allowNet, deny_net: denyNet };
    return Sandbox.#open(server ?? (await localServer(options)), SANDBOXES, json);
  }

  /** Finds one that exists. Closing it does not delete it. */
  static get(server: types.Server, name: string): Promise<Sandbox> {
    return Sandbox.#open(server, `${SANDBOXES}/${encodeURIComponent(name)}`);
  }

  static async listAll(server: types.Server): Promise<types.SandboxInfo[]> {
    const client = new Client(server);
    return (await client.call<{ sandboxes: types.SandboxInfo[] }>("GET", SANDBOXES)).sandboxes;
  }

  get server(): types.Server {
    return this.#client.server;
  }

  #call<T = void>(method: string, route: string, request?: Request): Promise<T> {
    return this.#client.call(method, this.#url + route, request);
  }

  #fetch(route: string, query?: Request["query"]): Promise<AsyncIterable<Buffer>> {
    return this.#client.stream("GET", this.#url + route, { query });
  }

  info(): Promise<types.SandboxInfo> {
    return this.#call("GET", "");
  }

  /** Runs a command to its end. */
  async run(args: types.Args, options: types.RunOptions = {}): Promise<types.Result> {
    const { stdin, head = HALF_OF_OUTPUT, tail = HALF_OF_OUTPUT, signal } = options;
    const request = { json: { ...command(args, options), stdin }, query: { head, tail }, signal };
    type Finished = types.Result & { exit: Ending };
    const { exit, stdout, stderr, truncated } = await this.#call<Finished>("POST", "/run", request);
    return { ...toExit(exit), stdout, stderr, truncated };
  }

  async #start(json: object): Promise<string> {
    const { id } = await this.#call<{ id: string }>("POST", "/commands", { json });
    return `${this.#url}/commands/${id}`;
  }

  async start(args: types.Args, options: types.StartOptions = {}): Promise<Command> {
    const overflow = options.dropOutput ? "drop" : "wait";
    const json = { ...command(args, options), open_stdin: options.openStdin, overflow };
    return new Command(this.#client, await this.#start(json));
  }

  /** Starts a command on a terminal. */
  async terminal(options: types.TerminalOptions = {}): Promise<Terminal> {
    const { args = SHELL, rows = 24, columns = 80 } = options;
    const url = await this.#start({ ...command(args, options), terminal: { rows, columns } });
    const started = new Command(this.#client, url);
    try {
      return new Terminal(await this.#client.websocket(`${url}/attach`), started);
    } catch (error) {
      await started.kill();
      throw error;
    }
  }

  /** Connects to a TCP port on which a command listens. */
  async connect(port: number): Promise<Duplex> {
    return new Tunnel(await this.#client.websocket(`${this.#url}/ports/${port}`));
  }

  /** Leads a port of 127.0.0.1, by default a free one, to `port`. Any local user can use it. */
  forward(port: number, localPort = 0): Promise<Forward> {
    return forward(() => this.connect(port), localPort);
  }

  /** A regular file's content. One of more than `limit` bytes fails as `too_large`. */
  async readBytes(path: string, options: { user?: string; limit?: number } = {}): Promise<Buffer> {
    const { user, limit = 256 << 20 } = options;
    return buffer(bounded(await this.#fetch("/file", { path, user }), path, limit));
  }

  async readText(path: string, options: { user?: string } = {}): Promise<string> {
    return (await this.readBytes(path, options)).toString();
  }

  /** Writes a file of up to 256 MiB, making the folders above it. */
  write(
    path: string,
    content: string | Uint8Array,
    { mode, user }: { mode?: number; user?: string } = {},
  ): Promise<void> {
    const query = { path, user, mode: mode?.toString(8).padStart(3, "0") };
    return this.#call("PUT", "/file", { query, content });
  }

  /** Removes a file or an empty folder. */
  remove(path: string): Promise<void> {
    return this.#call("DELETE", "/file", { query: { path } });
  }

  async listFolder(path = "."): Promise<types.Entry[]> {
    type Listing = { entries: types.Entry[]; truncated: boolean };
    const { entries, truncated } = await this.#call<Listing>("GET", "/folder", { query: { path } });
    if (!truncated) return entries;
    throw new UsrunError(`${path} has too many entries; list it by a command`, "too_large");
  }

  /** Copies all that is in a folder of this machine, up to 1 GiB, into the folder `path`. */
  async upload(local: string, path = ".", { user }: { user?: string } = {}): Promise<void> {
    // It fails plainly if there is no such folder.
    await readdir(local);
    const content = Readable.from(pack({ cwd: local }, ["."]));
    await this.#call("PUT", "/archive", { query: { path, user }, content });
  }

  /**
   * Copies all that is in the folder `path`, up to `limit` bytes, into one on this machine. A guest
   * made it, so nothing gets an owner or a setuid bit, and no symlink leads outside.
   */
  async download(path: string, local: string, { limit = 4 * 2 ** 30 } = {}): Promise<void> {
    const archive = bounded(await this.#fetch("/archive", { path }), path, limit);
    await mkdir(local, { recursive: true });
    const failures: string[] = [];
    const unpack = extract({
      cwd: local,
      preserveOwner: false,
      onReadEntry: (entry) => void (entry.mode &&= entry.mode & 0o777),
      // Only a failure of the file system has a syscall.
      onwarn: (_, message, cause) => void ("syscall" in cause && failures.push(message)),
    });
    await pipeline(archive, unpack);
    if (failures.length > 0) throw new UsrunError(`cannot unpack: ${failures[0]}`, "conflict");
  }

  async changes(): Promise<types.Change[]> {
    return (await this.#call<{ changes: types.Change[] }>("GET", "/changes")).changes;
  }

  /** Its changes to the project, for `git apply`. */
  async patch(): Promise<Buffer> {
    return buffer(await this.#fetch("/changes.patch"));
  }

  /** Records the project's files. Only a checkpoint with a name is never thinned out. */
  checkpoint(name?: string): Promise<types.Checkpoint> {
    return this.#call("POST", "/checkpoints", { json: { name } });
  }

  async checkpoints(): Promise<types.Checkpoint[]> {
    type List = { checkpoints: types.Checkpoint[] };
    return (await this.#call<List>("GET", "/checkpoints")).checkpoints;
  }

  /** Makes the project, or these paths of it, as at a checkpoint or at `"start"`. */
  rewind(point: types.Checkpoint | number | string, ...paths: string[]): Promise<types.Rewind> {
    const to = typeof point === "object" ? point.id : point;
    return this.#call("POST", "/rewind", { json: { to, paths } });
  }

  /** Copies its files, and none of its processes, to a new sandbox. */
  fork(name?: string): Promise<Sandbox> {
    return Sandbox.#open(this.server, `${this.#url}/fork`, { name, keep_running: true });
  }

  /** Applies its changes to the project on the server, where other sandboxes see them. */
  commit(options: { held?: boolean; force?: boolean } = {}): Promise<types.Commit> {
    return this.#call("POST", "/commit", { json: { ...options, keep_running: true } });
  }

  /** Kills its processes and keeps its files. The next call starts it again. */
  async stop(): Promise<void> {
    await this.#call("POST", "/stop");
  }

  /** Deletes it with all its changes. */
  delete(): Promise<void> {
    this.#isOwned = false;
    return this.#call("DELETE", "");
  }

  /** Deletes a sandbox that this object made, unless it is to be kept, and disconnects. */
  async close({ keep = false } = {}): Promise<void> {
    try {
      if (this.#isOwned && !keep) await this.delete();
    } finally {
      this.#isOwned = false;
      this.#client.close();
    }
  }

  [Symbol.asyncDispose](): Promise<void> {
    return this.close();
  }
}
