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
from collections.abc import Callable, Iterable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any, TypeVar
from urllib.parse import quote, urlencode

TENANTS = [f"tenant{number}" for number in range(10)]
SANDBOXES_EACH = 20
COMMANDS_EACH = 25
MAX_COMMANDS = 24
CLIENTS = 20
POLICY = "[limits]\nmemory = '128M'\npids = 32\ncpus = 0.25\ndisk = '32M'\n"
CHECKS = (
    "not_a_server_error,status_code_conformance,content_type_conformance,"
    "response_schema_conformance,ignored_auth"
)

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
    began = time.monotonic()
    for_each(BOXES, lambda box: server.call(box[0], "createSandbox", {"name": box[1]}))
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
        f"{len(BOXES)} sandboxes of {len(TENANTS)} tenants started in {created - began:.1f} s and "
        f"take {memory >> 10} MiB; {len(BOXES) * COMMANDS_EACH} commands gave the right output "
        f"in {ended - created:.1f} s"
    )


def check_tokens(server: Server) -> None:
    (owner, name), other = BOXES[0], TENANTS[1]
    server.call(owner, "stopSandbox", sandbox=name)
    server.call(owner, "createSandbox", {"name": "private", "project": "private"})
    command = server.call(owner, "startCommand", {"args": ["sleep", "600"]}, sandbox="private")
    values = {"sandbox": "private", "project": "private", "command": command["id"]}
    values |= {"question": "1", "path": "."}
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
    hog, bystanders = TENANTS[0], [box for box in BOXES if box[0] != TENANTS[0]]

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
    print(
        f"one tenant met its limits on processes, memory and disk and got {refusals[429]} quota "
        f"refusals; the others' median command took {loaded:.1f} ms, and {calm:.1f} ms before"
    )


def check_kill(server: Server) -> None:
    daemon = "trap '' TERM HUP; setsid sleep 600 & echo last > last"
    for_each(BOXES, lambda box: expect(server.shell(box, daemon)["exit"]["code"], 0))
    family, began = server.descendants(), time.monotonic()
    expect(len(family) > 3 * len(BOXES), True)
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


def check_fuzzing(server: Server, schemathesis: Path, examples: int) -> None:
    """Once with the names that it makes up, and once aimed at a sandbox and a command that exist."""
    who, name = BOXES[1]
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


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--usrun", type=Path, required=True)
    parser.add_argument("--schemathesis", type=Path, required=True)
    parser.add_argument("--examples", type=int, default=100, help="for each operation")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory(dir="/var/tmp") as folder:
        # Under root, each tenant's uid must be able to reach its own folder in it.
        Path(folder).chmod(0o711)
        server = Server(options.usrun.absolute(), Path(folder))
        try:
            for check in (check_load, check_tokens, check_runaway, check_kill):
                check(server)
            check_fuzzing(server, options.schemathesis.absolute(), options.examples)
        finally:
            server.process.terminate()
            status = server.process.wait()
            print((server.folder / "log").read_text(), end="")
        expect(status, 0)


if __name__ == "__main__":
    main()
