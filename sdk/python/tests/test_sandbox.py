"""The blocking classes, and through them those for asyncio. USRUN_URL makes this test a server."""

import os
import signal
import subprocess
import sys
import time
from collections.abc import Callable, Iterator
from pathlib import Path

import httpx
import pytest

from usrun import Sandbox, Server, UsrunError


@pytest.fixture
def sandbox() -> Iterator[Sandbox]:
    with Sandbox.create(env={"GREETING": "hello"}, limits={"memory": 128 << 20}) as made:
        yield made


def eventually(condition: Callable[[], bool]) -> None:
    deadline = time.monotonic() + 120
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.05)


def test_a_result_says_how_the_command_ended(sandbox: Sandbox) -> None:
    result = sandbox.run("echo $GREETING $A; cat >&2; exit 3", stdin="in", env={"A": "b"})
    assert (result.exit_code, result.stdout, result.stderr) == (3, "hello b\n", "in")
    assert sandbox.run("sleep 600", timeout=0.1).killed_by == "timeout"
    assert sandbox.run("head -c 1G /dev/zero | tail").killed_by == "memory"
    assert sandbox.run("seq 100", head=2, tail=4).stdout == "1\n[usrun: 286 bytes cut]\n100\n"
    assert sandbox.run(["no-such-program"]).exit_code == 127


def test_a_command_is_fed_followed_and_killed(sandbox: Sandbox) -> None:
    command = sandbox.start("echo ready; wc -c; exec sleep 600", open_stdin=True)
    assert next(command.output()).data == b"ready\n"
    command.write(bytes(3 << 20))
    command.close_stdin()
    assert next(command.output()).data == b"3145728\n"
    command.kill("TERM")
    assert (command.wait().exit_code, command.wait().killed_by) == (143, "request")
    command.kill()


def test_a_terminal_is_resized_and_hung_up(sandbox: Sandbox) -> None:
    with sandbox.terminal() as terminal:
        terminal.resize(40, 100)
        terminal.send("stty size; exit 4\n")
        assert b"40 100" in b"".join(iter(terminal.receive, b""))
        assert terminal.wait().exit_code == 4
    with sandbox.terminal(["yes"]) as terminal:
        assert terminal.receive().startswith(b"y")
    eventually(lambda: sandbox.run("pgrep -x yes").exit_code == 1)


def test_a_port_is_reached(sandbox: Sandbox) -> None:
    with pytest.raises(UsrunError, match="listens on port 8000"):
        sandbox.connect(8000)
    page = os.urandom(3 << 20)
    sandbox.write("page", page)
    next(sandbox.start("python3 -u -m http.server -b 127.0.0.1 8000").output())
    with sandbox.forward(8000) as forward:
        assert httpx.get(f"http://127.0.0.1:{forward.port}/page", trust_env=False).content == page
    with sandbox.connect(8000) as tunnel:
        tunnel.send("GET /page HTTP/1.0\r\n\r\n")
        tunnel.send_eof()
        assert b"".join(iter(tunnel.receive, b"")).endswith(page)


def test_folders_go_up_and_down(sandbox: Sandbox, tmp_path: Path) -> None:
    (tmp_path / "up/sub").mkdir(parents=True)
    (tmp_path / "up/sub/file").write_text("text")
    sandbox.upload(tmp_path / "up", "app")
    [entry] = sandbox.list_folder("app/sub")
    assert (entry.name, entry.size) == ("file", 4)
    assert int(entry.modified.timestamp()) == int((tmp_path / "up/sub/file").stat().st_mtime)
    sandbox.run("cd app; chmod 4755 sub/file; chown 7 sub/file; ln -s sub/file link")
    sandbox.download("app", tmp_path / "down")
    found = (tmp_path / "down/link").stat()
    assert (found.st_size, found.st_mode & 0o7777, found.st_uid) == (4, 0o755, os.getuid())
    with pytest.raises(UsrunError, match="over 100 bytes"):
        sandbox.download("app", tmp_path / "down", limit=100)
    # A later download must not follow the symlinks of an earlier one.
    sandbox.run(f"ln -s {tmp_path}/up app/out")
    sandbox.download("app", tmp_path / "down")
    sandbox.run("rm app/out; mkdir app/out; touch app/out/new")
    sandbox.download("app", tmp_path / "down")
    assert (tmp_path / "down/out/new").exists() and not (tmp_path / "up/new").exists()
    with pytest.raises(UsrunError) as caught:
        sandbox.read_text("app")
    assert (caught.value.code, caught.value.errno) == ("conflict", "EISDIR")


def test_a_sandbox_is_rewound_forked_and_committed(sandbox: Sandbox) -> None:
    sandbox.write("file", "one")
    first = sandbox.checkpoint("first")
    sandbox.write("file", "two")
    with sandbox.fork() as copy:
        assert sandbox.rewind(first).files == 1
        assert (sandbox.read_text("file"), copy.read_text("file")) == ("one", "two")
    assert sandbox.checkpoints()[0] == first
    assert b"+one" in sandbox.patch()
    with Sandbox.get(sandbox.server, sandbox.name) as same:
        assert [change.path for change in same.commit().applied] == ["file"]
    assert sandbox.changes() == []
    assert [one.name for one in Sandbox.list_all(sandbox.server)] == [sandbox.name]


def test_bad_settings_say_what_is_wrong(sandbox: Sandbox) -> None:
    with pytest.raises(UsrunError, match="no rule"):
        Sandbox.create(allow_net=["no rule"])
    with pytest.raises(UsrunError, match="Bearer TOKEN"):
        Sandbox.create(Server(sandbox.server.url, "dummy", sandbox.server.ca_file))
    with pytest.raises(UsrunError, match="connection to unix:/nonexistent"):
        Sandbox.create(Server("unix:/nonexistent", "dummy"))


def test_a_killed_client_leaves_no_server_or_file() -> None:
    script = """if True:
        import os, usrun
        sandbox = usrun.Sandbox.create()
        print(sandbox.server.url, sandbox.run("sleep 600 & echo $!").stdout, flush=True)
        os.kill(os.getpid(), 9)"""
    local = {name: value for name, value in os.environ.items() if name != "USRUN_URL"}
    ran = subprocess.run(
        [sys.executable, "-c", script], env=local, capture_output=True, check=False
    )
    assert ran.returncode == -signal.SIGKILL, ran.stderr
    url, guest = ran.stdout.decode().split()
    left = [Path(url.removeprefix("unix:")).parent, Path("/proc", guest)]
    eventually(lambda: not any(path.exists() for path in left))
