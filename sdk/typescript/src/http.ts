/** Requests and WebSockets to one server. */

import { readFileSync } from "node:fs";
import http from "node:http";
import https from "node:https";
import { connect } from "node:net";
import { Readable } from "node:stream";
import { buffer, text } from "node:stream/consumers";

import WebSocket from "ws";

import { refusal, UsrunError } from "./errors.js";
import type { Server } from "./types.js";

/** The most that the server takes in one message, or as one piece of input. */
const PIECE_SIZE = 1 << 20;
/** The server closes a connection that has been idle for 30 s. */
const POOL = { keepAlive: true, timeout: 15_000 };

export interface Request {
  /** A parameter that is undefined is left out. */
  query?: Record<string, string | number | boolean | undefined>;
  json?: object;
  content?: string | Uint8Array | Readable;
  signal?: AbortSignal;
}

export class Client {
  readonly #headers: Record<string, string>;
  readonly #socketPath: string | undefined;
  readonly #agent: http.Agent;

  constructor(readonly server: Server) {
    const { url, token, caFile } = server;
    this.#headers = { authorization: `Bearer ${token}` };
    if (url.startsWith("unix:")) {
      this.#socketPath = url.slice("unix:".length);
      this.#agent = new http.Agent(POOL);
    } else if (url.startsWith("https://")) {
      this.#agent = new https.Agent({ ...POOL, ca: caFile && readFileSync(caFile) });
    } else {
      throw new UsrunError(`${JSON.stringify(url)} must start with https:// or unix:`, "invalid");
    }
  }

  /** A server among several gives each sandbox a whole URL, which leads to that server. */
  #locate(url: string): URL {
    if (!this.#socketPath && url.startsWith("https://")) return new URL(url);
    const base = this.#socketPath ? "http://usrun" : this.server.url.replace(/\/$/, "");
    return new URL(base + new URL(url, base).pathname);
  }

  #unreachable(error: Error): Error {
    if (error.name === "AbortError") return error;
    return new UsrunError(`the connection to ${this.server.url} failed: ${error.message}`);
  }

  /** The reply's body, if the request succeeds. */
  async stream(method: string, url: string, request: Request = {}): Promise<AsyncIterable<Buffer>> {
    const { query = {}, json, content = JSON.stringify(json), signal } = request;
    const target = this.#locate(url);
    for (const [name, value] of Object.entries(query)) {
      if (value !== undefined) target.searchParams.set(name, String(value));
    }
    const socketPath = this.#socketPath;
    const options = { method, headers: this.#headers, agent: this.#agent, socketPath, signal };
    const reply = await new Promise<http.IncomingMessage>((resolve, reject) => {
      const sending = (socketPath ? http : https).request(target, options, resolve);
      sending.on("error", (error) => reject(this.#unreachable(error)));
      if (!(content instanceof Readable)) return void sending.end(content);
      content.on("error", (error) => (reject(error), sending.destroy())).pipe(sending);
    });
    if ((reply.statusCode ?? 0) >= 300) throw refusal(reply.statusCode, await text(reply));
    return this.#body(reply);
  }

  async *#body(reply: http.IncomingMessage): AsyncIterable<Buffer> {
    try {
      yield* reply;
    } catch {
      throw new UsrunError(
        "the reply broke off: the connection was lost, the sandbox stopped, or a file in it is " +
          "unreadable, lies too deep or shrank",
      );
    }
  }

  /** The reply's JSON, if it has any. */
  async call<T = void>(method: string, url: string, request?: Request): Promise<T> {
    const body = await buffer(await this.stream(method, url, request));
    return (body.length > 0 ? parse(body.toString()) : undefined) as T;
  }

  /** It starts paused, so that no message is lost before its user listens. */
  websocket(url: string): Promise<WebSocket> {
    const path = this.#socketPath;
    const way = path ? { createConnection: () => connect(path) } : { agent: this.#agent };
    const options = { ...way, headers: this.#headers, perMessageDeflate: false };
    const socket = new WebSocket(this.#locate(url).href.replace(/^http/, "ws"), options);
    return new Promise((resolve, reject) => {
      socket.on("open", () => (socket.pause(), resolve(socket)));
      socket.on("error", (error) => reject(this.#unreachable(error)));
      socket.on("unexpected-response", (_, reply) => {
        const refuse = (body: string) => reject(refusal(reply.statusCode, body));
        text(reply)
          .then(refuse, reject)
          .finally(() => socket.terminate());
      });
    });
  }

  close(): void {
    this.#agent.destroy();
  }
}

/** Parses the server's JSON, whose names are in snake case. */
export function parse(json: string): unknown {
  const camel = (name: string) => name.replace(/_(.)/g, (_, next: string) => next.toUpperCase());
  return JSON.parse(json, (_, value: unknown) => {
    if (typeof value !== "object" || value === null || Array.isArray(value)) return value;
    return Object.fromEntries(Object.entries(value).map(([name, field]) => [camel(name), field]));
  });
}

export function* pieces(data: string | Uint8Array): Iterable<Uint8Array> {
  const bytes = typeof data === "string" ? Buffer.from(data) : data;
  for (let at = 0; at < bytes.length; at += PIECE_SIZE) yield bytes.subarray(at, at + PIECE_SIZE);
}
