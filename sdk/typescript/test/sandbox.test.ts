/** USRUN_URL makes this test a server. */

import assert from "node:assert/strict";
import { randomBytes } from "node:crypto";
import * as fs from "node:fs/promises";
import { tmpdir } from "node:os";
import { buffer, text } from "node:stream/consumers";
import { test } from "node:test";

import { type Command, Sandbox } from "../src/index.js";

function scenario(name: string, steps: (sandbox: Sandbox) => Promise<void>): void {
  void test(name, async () => {
    await using sandbox = await Sandbox.create({ env: { GREETING: "hello" } });
    await steps(sandbox);
  });
}

async function nextOutput(command: Command): Promise<string | undefined> {
  for await (const { data } of command.output()) return data.toString();
}

scenario("a result says how the command ended", async (sandbox) => {
  const result = await sandbox.run("echo $GREETING; cat >&2; exit 3", { stdin: "in" });
  assert.deepEqual([result.exitCode, result.stdout, result.stderr], [3, "hello\n", "in"]);
  assert.equal((await sandbox.run("sleep 600", { timeoutSeconds: 0.1 })).killedBy, "timeout");
  const cut = await sandbox.run("seq 100", { head: 2, tail: 4 });
  assert.equal(cut.stdout, "1\n[usrun: 286 bytes cut]\n100\n");
  const signal = AbortSignal.timeout(100);
  await assert.rejects(sandbox.run("sleep 600", { signal }), { name: "AbortError" });
});

scenario("a command is fed, followed and killed", async (sandbox) => {
  const command = await sandbox.start("echo ready; wc -c; exec sleep 600", { openStdin: true });
  assert.equal(await nextOutput(command), "ready\n");
  await command.write(Buffer.alloc(3 << 20));
  await command.closeStdin();
  assert.equal(await nextOutput(command), "3145728\n");
  await command.kill("TERM");
  assert.deepEqual(await command.wait(), { exitCode: 143, killedBy: "request", error: null });
  await command.kill();
});

scenario("a terminal is resized and hung up", async (sandbox) => {
  const shell = await sandbox.terminal();
  shell.resize(40, 100);
  shell.write("stty size; exit 4\n");
  assert.match(await text(shell), /40 100/);
  assert.equal((await shell.wait()).exitCode, 4);
  const flood = await sandbox.terminal({ args: ["yes"] });
  await flood.close();
  assert.equal((await flood.wait()).exitCode, 129);
});

scenario("a port is reached", async (sandbox) => {
  await assert.rejects(sandbox.connect(8000), /listens on port 8000/);
  const page = randomBytes(3 << 20);
  await sandbox.write("page", page);
  await nextOutput(await sandbox.start("python3 -u -m http.server -b 127.0.0.1 8000"));
  await using forward = await sandbox.forward(8000);
  const reply = await fetch(`http://127.0.0.1:${forward.port}/page`);
  assert.ok(page.equals(Buffer.from(await reply.arrayBuffer())));
  const tunnel = await sandbox.connect(8000);
  const whole = await buffer(tunnel.end("GET /page HTTP/1.0\r\n\r\n"));
  assert.ok(page.equals(whole.subarray(-page.length)));
});

scenario("folders go up and down", async (sandbox) => {
  const local = await fs.mkdtemp(`${tmpdir()}/usrun-test-`);
  await fs.mkdir(`${local}/up/sub`, { recursive: true });
  await fs.writeFile(`${local}/up/sub/file`, "text");
  await sandbox.upload(`${local}/up`, "app");
  assert.equal((await sandbox.listFolder("app/sub"))[0]?.size, 4);
  await sandbox.run("cd app; chown 7 sub/file; chmod 4700 sub/file; ln -s sub/file link");
  await sandbox.download("app", `${local}/down`);
  const { size, mode, uid } = await fs.stat(`${local}/down/link`);
  assert.deepEqual([size, mode & 0o7777, uid], [4, 0o700, process.getuid?.()]);
  await assert.rejects(sandbox.readText("app"), { code: "conflict", errno: "EISDIR" });
  await assert.rejects(sandbox.download("app", `${local}/down`, { limit: 100 }), /over 100 bytes/);
  await assert.rejects(sandbox.upload(`${local}/missing`), { code: "ENOENT" });
  await fs.rm(local, { recursive: true });
});

scenario("a sandbox is rewound, forked and committed", async (sandbox) => {
  await sandbox.write("file", "one");
  const first = await sandbox.checkpoint("first");
  await sandbox.write("file", "two");
  await using copy = await sandbox.fork();
  await sandbox.rewind(first);
  assert.deepEqual([await sandbox.readText("file"), await copy.readText("file")], ["one", "two"]);
  assert.match((await sandbox.patch()).toString(), /\+one/);
  await using same = await Sandbox.get(sandbox.server, sandbox.name);
  assert.equal((await same.commit()).applied[0]?.path, "file");
  assert.deepEqual(await sandbox.changes(), []);
  assert.equal((await Sandbox.listAll(sandbox.server)).length, 2);
});

scenario("bad settings say what is wrong", async ({ server }) => {
  await assert.rejects(Sandbox.create({ allowNet: ["no rule"] }), /no rule/);
  await assert.rejects(Sandbox.create({ server: { ...server, token: "dummy" } }), /Bearer TOKEN/);
  const nowhere = { url: "unix:/nonexistent", token: "dummy" };
  await assert.rejects(Sandbox.create({ server: nowhere }), { code: "unreachable" });
});
