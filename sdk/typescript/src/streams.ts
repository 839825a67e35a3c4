/** What goes on after the call that began it: commands, terminals and connections to ports. */

import { once } from "node:events";
import { type AddressInfo, createServer, type Socket } from "node:net";
import { Duplex, pipeline } from "node:stream";
import { finished } from "node:stream/promises";

import type WebSocket from "ws";

import { UsrunError } from "./errors.js";
import { type Client, parse, pieces } from "./http.js";
import type { Chunk, Exit } from "./types.js";

/** The server's form of an `Exit`. */
export interface Ending extends Omit<Exit, "exitCode"> {
  code: number | null;
  signal: number | null;
}

type Event =
  | { type: "stdout" | "stderr" | "gap"; data?: string; next: number }
  | { type: "exit"; exit: Ending }
  | { type: "error"; code: string; message: string }
  | { type: "eof" };

export function toExit({ code, signal, killedBy, error }: Ending): Exit {
  return { exitCode: signal === null ? code : 128 + signal, killedBy, error };
}

/** A command that has been started. */
export class Command {
  readonly #client: Client;
  readonly #url: string;
  #position = 0;
  #exit: Exit | undefined;

  constructor(client: Client, url: string) {
    this.#client = client;
    this.#url = url;
  }

  /** Its output as it comes, from where the last call left off, until it ends. */
  async *output(): AsyncIterable<Chunk> {
    const query = { encoding: "base64", from: this.#position };
    let unfinished = "";
    for await (const piece of await this.#client.stream("GET", `${this.#url}/output`, { query })) {
      const lines = (unfinished + piece.toString("latin1")).split("\n");
      unfinished = lines.pop() ?? "";
      for (const line of lines) {
        const event = parse(Buffer.from(line, "latin1").toString()) as Event;
        if (event.type === "exit") this.#exit = toExit(event.exit);
        if (!("next" in event)) continue;
        this.#position = event.next;
        yield { stream: event.type, data: Buffer.from(event.data ?? "", "base64") };
      }
    }
  }

  /** Waits for its end, and drops the output that has not been read. */
  async wait(): Promise<Exit> {
    while (!this.#exit) for await (const dropped of this.output()) void dropped;
    return this.#exit;
  }

  /** Writes to its standard input, which `openStdin` has left open. */
  async write(data: string | Uint8Array): Promise<void> {
    for (const content of pieces(data)) {
      await this.#client.call("POST", `${this.#url}/input`, { content });
    }
  }

  closeStdin(): Promise<void> {
    return this.#client.call("POST", `${this.#url}/input`, { query: { close: true } });
  }

  /** Signals its process group, unless it has ended. */
  async kill(signal = "SIGKILL"): Promise<void> {
    try {
      await this.#client.call("POST", `${this.#url}/signal`, { json: { signal } });
    } catch (error) {
      const hasEnded = error instanceof UsrunError && /^(conflict|not_found)$/.test(error.code);
      if (!hasEnded) throw error;
    }
  }
}

/** Bytes both ways on a WebSocket. Ending it ends one direction. */
export class Tunnel extends Duplex {
  protected exit: Exit | undefined;

  constructor(protected readonly socket: WebSocket) {
    super();
    let hasEnded = false;
    socket.on("message", (data: Buffer, isBinary) => {
      if (isBinary) return void (this.push(data) || this.destroyed || socket.pause());
      const event = parse(data.toString()) as Event;
      if (event.type === "error") this.destroy(new UsrunError(event.message, event.code));
      if (event.type === "exit") this.exit = toExit(event.exit);
      if (event.type === "exit" || event.type === "eof") {
        hasEnded = true;
        this.push(null);
      }
    });
    socket.on("close", () => hasEnded || this.destroy(new UsrunError("the connection broke off")));
  }

  override _read(): void {
    this.socket.resume();
  }

  override _write(data: Buffer, _: unknown, done: (error?: Error | null) => void): void {
    const all = [...pieces(data)];
    const last = all.pop() ?? data;
    for (const piece of all) this.socket.send(piece, () => {});
    this.socket.send(last, done);
  }

  override _final(done: () => void): void {
    this.socket.send(JSON.stringify({ type: "eof" }), () => done());
  }

  override _destroy(error: Error | null, done: (error: Error | null) => void): void {
    // The server's answer comes only after all that is still unread.
    this.socket.resume();
    this.socket.close();
    done(error);
  }
}

/** A command on a terminal: write its keys, and read its screen. */
export class Terminal extends Tunnel {
  readonly #command: Command;

  constructor(socket: WebSocket, command: Command) {
    super(socket);
    this.#command = command;
  }

  resize(rows: number, columns: number): void {
    this.socket.send(JSON.stringify({ type: "resize", rows, columns }), () => {});
  }

  /** Waits for its end, and drops the output that nobody reads. */
  async wait(): Promise<Exit> {
    if (!this.destroyed) await finished(this.resume(), { writable: false });
    return this.exit ?? this.#command.wait();
  }

  /** Hangs up. */
  async close(): Promise<void> {
    this.destroy();
    await this.#command.kill("SIGHUP");
  }

  override [Symbol.asyncDispose](): Promise<void> {
    return this.close();
  }
}

/** A port on this machine's loopback that leads to one inside. */
export interface Forward extends AsyncDisposable {
  port: number;
  close(): Promise<void>;
}

export async function forward(connect: () => Promise<Duplex>, port: number): Promise<Forward> {
  const sockets = new Set<Socket>();
  const server = createServer({ allowHalfOpen: true }, (socket) => {
    sockets.add(socket);
    socket.on("error", () => {}).on("close", () => sockets.delete(socket));
    connect().then(
      (tunnel) => pipeline(socket, tunnel, socket, () => {}),
      () => socket.destroy(),
    );
  });
  await once(server.listen(port, "127.0.0.1"), "listening");
  const close = async () => {
    for (const socket of sockets) socket.destroy();
    if (server.listening) await once(server.close(), "close");
  };
  return { port: (server.address() as AddressInfo).port, close, [Symbol.asyncDispose]: close };
}
