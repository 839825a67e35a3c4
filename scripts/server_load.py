#!/usr/bin/env python3
"""Start `usrun serve` with TLS on loopback, and hold it to its promises at full size.

The client knows one path, that of the OpenAPI document, and finds every other in it.
"""

import argparse
import hashlib
import http.client
import json
import os
import re
import secrets
import ssl
import statistics
import subprocess
import tempfile
import threading
import time
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from pathlib import Path
from typing import Any, TypeVar
from urllib.parse import quote, urlencode

TENANTS = [f"tenant{number}" for number in range(20)]
SANDBOXES_EACH = 50
COMMANDS_EACH = 5
MAX_COMMANDS = 24
CLIENTS = 20
# The last sandboxes are started one at a time, to time a start on a full server.
ALONE = 20
# A sandbox with a process samples its limits, so only this many have one at a time.
BUSY = 200
POLICY = "[limits]\nmemory = '128M'\npids = 32\ncpus = 0.25\ndisk = '32M'\n"
CHECKS = (
    "not_a_server_error,status_code_conformance,content_type_conformance,"
    "response_schema_conformance,ignored_auth"
)
# Fields whose values differ from one run to the next.
VARYING = {"id", "created", "last_used", "storage"}

T = TypeVar("T")
Box = tuple[str, str]
BOXES: list[Box] = [(who, f"{who}-{number}") for number in range(SANDBOXES_EACH) for who in TENANTS]


def expect(found: object, wanted: object) -> None:
    if found != wanted:
        raise AssertionError(f"expected {wanted!r}, found {found!r}")


def for_each(items: Iterable[T], work: Callable[[T], object]) -> None:
    with ThreadPoolExecutor(CLIENTS) as pool:
        list(pool.map(work, items))


class Server:
    """The server's process, and requests to it."""

    def __init__(self, usrun: Path, folder: Path) -> None:
        self.usrun, self.folder = usrun, folder
        self.tokens = {who: secrets.token_hex(32) for who in TENANTS}
        self.certificate = folder / "certificate.pem"
        make = "openssl req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes"
        make += " -subj /CN=usrun -addext subjectAltName=IP:127.0.0.1"
        make += " -keyout key.pem -out certificate.pem"
        subprocess.run(make.split(), cwd=folder, check=True, capture_output=True)
        self.tls = ssl.create_default_context(cafile=self.certificate)
        config = f"""version = 1
            state = 'state'
            tls = {{ certificate = 'certificate.pem', key = 'key.pem' }}
            defaults.policy = 'policy.toml'
            defaults.max_running = {SANDBOXES_EACH}
            defaults.max_commands = {MAX_COMMANDS}\n"""
        for who, token in self.tokens.items():
            digest = hashlib.sha256(token.encode()).hexdigest()
            config += f"tenants.{who}.token_sha256 = ['{digest}']\n"
        (folder / "server.toml").write_text(config)
        (folder / "policy.toml").write_text(POLICY)
        self.start()

    def start(self) -> None:
        log = self.folder / "log"
        command = [str(self.usrun), "serve", "--config=server.toml", "--listen=127.0.0.1:0"]
        with log.open("w") as output:
            self.process = subprocess.Popen(command, cwd=self.folder, stderr=output)
        while not (found := re.search(r"listening on https://.*:(\d+)\n", log.read_text())):
            expect((self.process.poll(), log.read_text()), (None, log.read_text()))
            time.sleep(0.05)
        self.port, self.local = int(found[1]), threading.local()
        document = json.loads(self.send(TENANTS[0], "GET", "/v1/openapi.json", None)[1])
        self.operations = {
            operation["operationId"]: (method.upper(), path, operation)
            for path, methods in document["paths"].items()
            for method, operation in methods.items()
        }

    def stop(self) -> None:
        self.process.terminate()
        status = self.process.wait()
        print((self.folder / "log").read_text(), end="")
        expect(status, 0)

    def send(
        self, who: str | None, method: str, path: str, body: bytes | None
    ) -> tuple[int, bytes]:
        # The server closes a connection that has been idle for 30 s.
        if time.monotonic() > getattr(self.local, "fresh_until", 0):
            self.local.link = http.client.HTTPSConnection(
                "127.0.0.1", self.port, context=self.tls, timeout=120
            )
        headers = {"Authorization": f"Bearer {self.tokens[who]}"} if who else {}
        self.local.link.request(method, path, body, headers)
        response = self.local.link.getresponse()
        reply = response.status, response.read()
        self.local.fresh_until = time.monotonic() + 10
        return reply

    def attempt(
        self, who: str | None, name: str, body: Any = None, **values: str
    ) -> tuple[int, bytes]:
        """Call the operation `name` with those of `values` that it takes."""
        method, path, operation = self.operations[name]
        query = {}
        for parameter in (one for one in operation["parameters"] if one["name"] in values):
            value = values[parameter["name"]]
            if parameter["in"] == "path":
                path = path.replace(f"{{{parameter['name']}}}", quote(value, safe=""))
            else:
                query[parameter["name"]] = value
        data = body if body is None or isinstance(body, bytes) else json.dumps(body).encode()
        return self.send(who, method, f"{path}?{urlencode(query)}", data)

    def call(self, who: str, name: str, body: Any = None, **values: str) -> Any:
        """The same for a call that must succeed, with its reply decoded as the document says."""
        status, reply = self.attempt(who, name, body, **values)
        documented = self.operations[name][2]["responses"].get(str(status))
        if documented is None:
            raise AssertionError(f"{name}: {status} {reply!r}")
        if "application/x-ndjson" in documented.get("content", {}):
            return [json.loads(line) for line in reply.splitlines()]
        return json.loads(reply) if "application/json" in documented.get("content", {}) else reply

    def shell(self, box: Box, script: str) -> Any:
        return self.call(box[0], "runCommand", {"args": ["sh", "-c", script]}, sandbox=box[1])

    def descendants(self) -> set[int]:
        family, processes = {self.process.pid}, living_processes()
        while born := {pid for pid, parent in processes.items() if parent in family} - family:
            family |= born
        return family


def living_processes() -> dict[int, int]:
    """The parent of each."""
    parents = {}
    for path in Path("/proc").glob("[0-9]*/stat"):
        try:
            state, parent = path.read_text().rpartition(")")[2].split()[:2]
        except OSError:
            continue
        if state != "Z":
            parents[int(path.parent.name)] = int(parent)
    return parents


def check_command(server: Server, box: Box, number: int) -> None:
    """Its output depends on its input, its variables and all that ran in the sandbox before."""
    who, name = box
    script = 'echo "$WORD" >> log; cat log; cat >&2; exit $0'
    word, text = f"{name}.{number}", secrets.token_hex(8)
    command = {"args": ["sh", "-c", script, str(number)], "env": {"WORD": word}, "stdin": text}
    if number % 2:
        result = server.call(who, "runCommand", command, sandbox=name)
    else:
        started = server.call(who, "startCommand", command, sandbox=name)
        events = server.call(who, "streamOutput", sandbox=name, command=started["id"])
        result = events[-1] | {
            stream: "".join(event["data"] for event in events if event["type"] == stream)
            for stream in ("stdout", "stderr")
        }
    log = "".join(f"{name}.{earlier}\n" for earlier in range(number + 1))
    expect((result["stdout"], result["stderr"], result["exit"]["code"]), (log, text, number))


def check_load(server: Server) -> None:
    starts = []

    def create(box: Box) -> None:
        asked = time.monotonic()
        server.call(box[0], "createSandbox", {"name": box[1]})
        starts.append((time.monotonic() - asked) * 1000)

    began = time.monotonic()
    for_each(BOXES[:-ALONE], create)
    for box in BOXES[-ALONE:]:
        create(box)
    created = time.monotonic()
    for number in range(COMMANDS_EACH):
        for_each([(box, number) for box in BOXES], lambda job: check_command(server, *job))
    ended = time.monotonic()
    for who in TENANTS:
        states = [one["state"] for one in server.call(who, "listSandboxes")["sandboxes"]]
        expect(states, ["running"] * SANDBOXES_EACH)
    rollups = [Path(f"/proc/{pid}/smaps_rollup").read_text() for pid in server.descendants()]
    memory = sum(int(size) for text in rollups for size in re.findall(r"\nPss: +(\d+)", text))
    print(
        f"{len(BOXES)} sandboxes of {len(TENANTS)} tenants started in {created - began:.1f} s, "
        f"the last ones in {statistics.median(starts[-ALONE:]):.0f} ms each, and take "
        f"{memory >> 10} MiB; {len(BOXES) * COMMANDS_EACH} commands gave the right output "
        f"in {ended - created:.1f} s"
    )


def check_tokens(server: Server) -> None:
    (owner, name), other = BOXES[0], TENANTS[1]
    server.call(owner, "stopSandbox", sandbox=name)
    server.call(owner, "createSandbox", {"name": "private", "project": "private"})
    command = server.call(owner, "startCommand", {"args": ["sleep", "600"]}, sandbox="private")
    values = {"sandbox": "private", "project": "private", "command": command["id"]}
    values |= {"question": "1", "path": ".", "port": "1", "image": "private"}
    for operation, (_, path, description) in server.operations.items():
        body: Any = {} if "requestBody" in description else None
        is_open = description.get("security") == []
        expect(server.attempt(None, operation, body, **values)[0], 200 if is_open else 401)
        status, reply = server.attempt(other, operation, body, **values)
        if "{" in path:
            expect((operation, status), (operation, 404))
        else:
            expect((status < 500, owner.encode() in reply), (True, False))
    expect(server.call(owner, "getCommand", **values)["exit"], None)
    server.call(owner, "deleteSandbox", **values)
    server.shell(BOXES[0], "true")
    print(f"{len(server.operations)} routes gave nothing to no token or to another tenant's")


def check_runaway(server: Server) -> None:
    hog, bystanders = TENANTS[0], [box for box in BOXES[:200] if box[0] != TENANTS[0]]

    def median_time() -> float:
        times = []
        for box in bystanders:
            began = time.monotonic()
            expect(server.shell(box, f"echo {box[1]}")["stdout"], f"{box[1]}\n")
            times.append(time.monotonic() - began)
        return statistics.median(times) * 1000

    loads = {
        "pids": "for n in $(seq 999); do sleep 60 & done",
        "memory": "for n in $(seq 99); do head -c 1G /dev/zero | tail; done",
        "disk": "for n in $(seq 999); do head -c 8M /dev/zero > /tmp/$n; done",
        "processor": "while :; do :; done",
        "output": "yes",
    }
    names = dict(zip(loads, (name for who, name in BOXES if who == hog), strict=False))
    refusals: Counter[int] = Counter()
    is_over = threading.Event()

    def start(load: str) -> int:
        command = {"args": ["sh", "-c", loads[load]], "timeout_seconds": 120}
        return server.attempt(hog, "startCommand", command, sandbox=names[load])[0]

    def flood() -> None:
        while not is_over.is_set():
            refusals.update([start("processor"), server.attempt(hog, "createSandbox", {})[0]])
            expect(server.call(hog, "getTenant")["usage"]["commands"] <= MAX_COMMANDS, True)

    def reached() -> list[list[str]]:
        found = (server.call(hog, "getSandbox", sandbox=names[one]) for one in list(loads)[:3])
        return [sandbox["limits_reached"] for sandbox in found]

    calm = median_time()
    expect([start(load) for load in loads], [201] * len(loads))
    with ThreadPoolExecutor(1) as pool:
        flooding = pool.submit(flood)
        try:
            loaded, deadline = median_time(), time.monotonic() + 60
            while not all(reached()) and time.monotonic() < deadline:
                time.sleep(0.1)
        finally:
            is_over.set()
        flooding.result()
    expect(reached(), [["pids"], ["memory"], ["disk"]])
    expect(set(refusals), {201, 429})
    for name in names.values():
        server.call(hog, "stopSandbox", sandbox=name)
    # It can make no file while it is past its limit.
    expect(server.shell((hog, names["disk"]), "rm /tmp/*")["exit"]["code"], 0)
    print(
        f"one tenant met its limits on processes, memory and disk and got {refusals[429]} quota "
        f"refusals; the others' median command took {loaded:.1f} ms, and {calm:.1f} ms before"
    )


def check_kill(server: Server) -> None:
    daemon = "trap '' TERM HUP; setsid sleep 600 & echo last > last"
    for_each(BOXES[BUSY:], lambda box: server.shell(box, "echo last > last"))
    for_each(BOXES[:BUSY], lambda box: expect(server.shell(box, daemon)["exit"]["code"], 0))
    family, began = server.descendants(), time.monotonic()
    expect(len(family) > 2 * len(BOXES) + BUSY, True)
    server.process.kill()
    server.process.wait()
    while family & set(living_processes()) and time.monotonic() < began + 30:
        time.sleep(0.05)
    expect(family & set(living_processes()), set())
    gone = time.monotonic() - began
    server.start()
    for who in TENANTS:
        listed = {one["name"] for one in server.call(who, "listSandboxes")["sandboxes"]}
        expect(listed, {name for owner, name in BOXES if owner == who})
    for who, name in BOXES:
        changes = server.call(who, "listChanges", sandbox=name)["changes"]
        expect([change["path"] for change in changes], ["last", "log"])
        last_line = f"+{name}.{COMMANDS_EACH - 1}\n".encode()
        expect(last_line in server.call(who, "getPatch", sandbox=name), True)
    print(
        f"SIGKILL: all {len(family)} processes were gone within {gone:.1f} s, and after the "
        f"restart all {len(BOXES)} sandboxes were listed with their changes"
    )


def use_every_route(server: Server, name: str) -> dict[str, Any]:
    """The reply to each operation of the first release, called in an order in which it succeeds."""
    replies: dict[str, Any] = {}
    values = {"sandbox": name, "project": name, "path": "file"}

    def call(operation: str, body: Any = None, **own: str) -> Any:
        replies[operation] = server.call(TENANTS[0], operation, body, **values | own)
        return replies[operation]

    call("createSandbox", {"name": name, "project": name, "env": {"A": "1"}})
    call("writeFile", b"text", mode="600")
    call("runCommand", {"args": ["sh", "-c", "echo $A; touch .envrc; seq 999999 >&2; exit 3"]})
    values["command"] = call("startCommand", {"args": ["cat"], "open_stdin": True})["id"]
    call("sendInput", b"")
    call("sendSignal", {"signal": "TERM"})
    call("listFolder", path=".")
    for operation in [
        *("streamOutput", "getCommand", "listCommands", "readFile", "listChanges", "getPatch"),
        *("getTar", "listQuestions", "getSandbox", "listSandboxes", "listProjects", "getTenant"),
        *("getHealth", "getMetrics", "getOpenApi", "streamAudit", "commitChanges", "removeFile"),
    ]:
        call(operation)
    call("forkSandbox", {"name": f"{name}-copy"})
    call("deleteSandbox", sandbox=f"{name}-copy")
    for operation in ("stopSandbox", "discardChanges", "deleteSandbox", "deleteProject"):
        call(operation)
    refusal = server.attempt(TENANTS[0], "answerQuestion", {"answer": "no"}, question="1", **values)
    return replies | {"answerQuestion": json.loads(refusal[1])}


def check_covers(new: Any, old: Any, where: str) -> None:
    """`new` has all that `old` has, and may have more fields."""
    if isinstance(old, dict):
        for name in old.keys() - VARYING:
            check_covers(new[name], old[name], f"{where}.{name}")
    elif isinstance(old, list):
        expect((where, len(new)), (where, len(old)))
        for pair in zip(new, old, strict=True):
            check_covers(*pair, where)
    else:
        expect((where, new), (where, old))


def check_upgrade(server: Server, usrun: Path) -> None:
    """`server` is the first release. Then `usrun` takes over its settings and its state."""
    box = (TENANTS[1], "kept")
    request = {"name": "kept", "project": "app", "env": {"A": "1"}, "limits": {"pids": 20}}
    server.call(box[0], "createSandbox", request)
    server.shell(box, "echo committed > old; echo also > gone")
    server.call(box[0], "commitChanges", {}, sandbox="kept")
    server.shell(box, "rm gone; echo changed > new; mkdir /workspace; echo own > /workspace/file")
    stored = server.call(box[0], "stopSandbox", sandbox="kept")
    patch = server.call(box[0], "getPatch", sandbox="kept")
    before = use_every_route(server, "tour")
    expect(before.keys(), server.operations.keys())
    server.stop()

    server.usrun = usrun
    server.start()
    check_covers(server.call(box[0], "getSandbox", sandbox="kept"), stored, "the record")
    expect(server.call(box[0], "getPatch", sandbox="kept"), patch)
    found = server.shell(box, "echo $A; cat * /workspace/file")["stdout"]
    expect(found, "1\nchanged\ncommitted\nown\n")
    server.call(box[0], "createCheckpoint", {}, sandbox="kept")
    committed = server.call(box[0], "commitChanges", {"keep_running": True}, sandbox="kept")
    expect([change["path"] for change in committed["applied"]], ["gone", "new"])
    after = use_every_route(server, "tour")
    for operation in before.keys() - {"getMetrics", "getOpenApi", "streamAudit", "getTar"}:
        check_covers(after[operation], before[operation], operation)
    print(f"the release's {len(before)} routes answer as they did, and its records are taken over")


def check_fuzzing(server: Server, schemathesis: Path, examples: int) -> None:
    """Once with the names that it makes up, and once aimed at a sandbox and a command that exist."""
    who, name = BOXES[1]
    server.call(who, "createSandbox", {"name": name})
    sleeper = {
        "args": ["sh", "-c", "echo text; exec cat"],
        "open_stdin": True,
        "timeout_seconds": 5,
    }
    command = server.call(who, "startCommand", sleeper, sandbox=name)["id"]
    aimed = f"[parameters]\nsandbox = '{name}'\ncommand = '{command}'\nfollow = false\n"
    sparing = ["--exclude-operation-id=deleteSandbox", "--exclude-operation-id=createSandbox"]
    for tenant, settings, options in [(who, aimed, sparing), (TENANTS[2], "", [])]:
        # Following the log of a sandbox that runs would never end.
        (server.folder / "schemathesis.toml").write_text(settings or "parameters.follow = false")
        arguments = [
            f"https://127.0.0.1:{server.port}/v1/openapi.json",
            f"--header=Authorization: Bearer {server.tokens[tenant]}",
            f"--tls-verify={server.certificate}",
            f"--checks={CHECKS}",
            f"--max-examples={examples}",
            "--warnings=off",
            "--suppress-health-check=all",
        ]
        run = [str(schemathesis), "run", *arguments, *options]
        subprocess.run(run, cwd=server.folder, env=os.environ | {"no_proxy": "*"}, check=True)
    for tenant in TENANTS:
        metrics = server.call(tenant, "getMetrics").decode()
        expect(re.findall(r'status="5.*|restarts_total.*[1-9]\d*$', metrics, re.MULTILINE), [])
    print("schemathesis found no fault, and the server counted no 5xx and no restart")


@contextmanager
def serving(usrun: Path) -> Iterator[Server]:
    with tempfile.TemporaryDirectory(dir="/var/tmp") as folder:
        # Under root, each tenant's uid must be able to reach its own folder in it.
        Path(folder).chmod(0o711)
        server = Server(usrun.absolute(), Path(folder))
        try:
            yield server
        finally:
            server.stop()


def main() -> None:
    steps = ["upgrade", "load", "fuzz"]
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--usrun", type=Path, required=True)
    parser.add_argument("--released", type=Path, required=True, help="the first release's usrun")
    parser.add_argument("--schemathesis", type=Path, required=True)
    parser.add_argument("--examples", type=int, default=100, help="for each operation")
    parser.add_argument("--only", nargs="+", choices=steps, default=steps)
    options = parser.parse_args()
    if "upgrade" in options.only:
        with serving(options.released) as server:
            check_upgrade(server, options.usrun.absolute())
    if "load" in options.only:
        with serving(options.usrun) as server:
            for check in (check_load, check_tokens, check_runaway, check_kill):
                check(server)
    if "fuzz" in options.only:
        with serving(options.usrun) as server:
            check_fuzzing(server, options.schemathesis.absolute(), options.examples)


if __name__ == "__main__":
    main()
