/** Unprivileged Linux sandboxes, on this machine or on a usrun server. */

export { UsrunError } from "./errors.js";
export { Sandbox } from "./sandbox.js";
export { serverFromEnv } from "./server.js";
export type { Command, Forward, Terminal } from "./streams.js";
export type * from "./types.js";
