/** Where sandboxes run: on a server that is named, or on one that this process starts. */

import { spawn } from "node:child_process";
import { randomBytes } from "node:crypto";
import { existsSync } from "node:fs";
import type { Socket } from "node:net";
import { createInterface } from "node:readline";
import { fileURLToPath } from "node:url";

import { UsrunError } from "./errors.js";
import type { SandboxOptions, Server } from "./types.js";

/** The one in USRUN_URL, USRUN_TOKEN and USRUN_CA_FILE, if there is one. */
export function serverFromEnv(): Server | undefined {
  const { USRUN_URL: url, USRUN_TOKEN: token, USRUN_CA_FILE: caFile } = process.env;
  if (!url) return undefined;
  if (!token) throw new UsrunError("USRUN_URL is set, so set USRUN_TOKEN too", "unauthenticated");
  return { url, token, caFile };
}

const local = new Map<string, Promise<Server>>();

/** A private server that grants just what `options` ask for. Equal grants share one. */
export function localServer({ allowNet = [], limits = {} }: SandboxOptions): Promise<Server> {
  const grants = { allow_net: allowNet, limits };
  const key = JSON.stringify(grants);
  const server = local.get(key) ?? start(grants);
  local.set(key, server);
  server.catch(() => local.delete(key));
  return server;
}

/** The server ends and removes its files when its input closes, so also if this process is killed. */
function start(grants: object): Promise<Server> {
  const packaged = fileURLToPath(new URL("../../bin/usrun", import.meta.url));
  const binary = process.env.USRUN_BINARY || packaged;
  const token = randomBytes(32).toString("hex");
  return new Promise((resolve, reject) => {
    if (process.platform !== "linux" || !existsSync(binary)) {
      const needs = `local sandboxes need Linux and ${binary}`;
      throw new UsrunError(`${needs}; set USRUN_BINARY, or name a server`);
    }
    const child = spawn(binary, ["serve", "--private"], {
      stdio: ["pipe", "pipe", "inherit"],
      detached: true,
    });
    const fail = (cause: unknown) =>
      reject(new UsrunError(`the local server did not start: ${String(cause)}`));
    child.on("error", fail).on("close", (code, signal) => fail(signal ?? `status ${code}`));
    child.stdin.on("error", () => {}).write(JSON.stringify({ token, ...grants }) + "\n");
    createInterface(child.stdout).once("line", (line) => {
      if (!line.startsWith("unix:")) return fail(line);
      for (const handle of [child, child.stdin as Socket, child.stdout as Socket]) handle.unref();
      resolve({ url: line, token });
    });
  });
}
