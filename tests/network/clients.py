#!/usr/bin/env python3
"""clients.py USRUN [CLIENT...]: runs real clients through the gateway, against loopback servers.

Each must work with its rule and no proxy variable, and fail promptly without the rule, with
nothing arriving. It needs cargo, node 20.10 or later with npm, and these Debian packages:
curl wget git openssh-client openssh-server openssl python3-pip golang-go default-jdk-headless
musl-tools. sshd wants a user with a login shell, and for root the folder /run/sshd.
"""

import base64
import hashlib
import http.server
import io
import json
import os
import pwd
import shutil
import socket
import ssl
import subprocess
import sys
import tarfile
import tempfile
import threading
import time
import zipfile
from pathlib import Path

PROMPT_SECONDS = 20
arrivals: list[object] = []

# Each prints `payload`. The clients that wait between retries are told not to retry.
CLIENTS = {
    "curl": "curl -fsS --cacert ca.pem $HTTPS/file",
    "wget": "wget -qO- --ca-certificate ca.pem $HTTPS/file",
    "git-http": "git -c http.sslCAInfo=ca.pem clone -q $HTTPS/repo.git out && cat out/file",
    "git-ssh": "GIT_SSH_COMMAND='ssh -F none -i key -o StrictHostKeyChecking=no' git clone -q $SSH out && cat out/file",
    "pip": "python3 -m pip -q install --retries 0 --cert ca.pem -i $HTTPS/simple -t out demo && PYTHONPATH=out python3 -m demo",
    "npm": "npm install --silent --no-audit --fetch-retries 0 --cafile ca.pem --prefix out --registry $HTTPS/npm demo && node out/node_modules/demo",
    "cargo": """cargo new -q --vcs none out && cd out && echo 'demo = { version = "1", registry = "own" }' >> Cargo.toml &&
        echo 'fn main() { demo::say() }' > src/main.rs && CARGO_NET_RETRY=0 CARGO_HTTP_CAINFO=../ca.pem \\
        CARGO_REGISTRIES_OWN_INDEX=sparse+$HTTPS/crates/ cargo run -q""",
    "go": "SSL_CERT_FILE=ca.pem ./fetch $HTTPS/file",
    "java": "java Fetch.java $HTTP/file",
    "fetch": """NODE_EXTRA_CA_CERTS=ca.pem node -e 'fetch(process.argv[1]).then((r) => r.text()).then(console.log)' $HTTPS/file""",
    "websocket": """node --experimental-websocket -e 'const socket = new WebSocket(process.argv[1]);
        socket.onopen = () => socket.send("daolyap"); socket.onerror = () => process.exit(1);
        socket.onmessage = ({ data }) => { console.log(data); process.exit() }' ws${HTTP#http}/socket""",
    "musl": "musl-gcc -static fetch.c -o out && ./out ${HTTP##*:} | tail -1",
}

SOURCES = {
    "fetch.go": """package main
import ("io"; "net/http"; "os")
func main() { reply, err := http.Get(os.Args[1]); if err != nil { panic(err) }; io.Copy(os.Stdout, reply.Body) }""",
    "Fetch.java": """import java.net.http.*;
class Fetch { public static void main(String[] args) throws Exception {
    var request = HttpRequest.newBuilder(java.net.URI.create(args[0])).build();
    System.out.print(HttpClient.newHttpClient().send(request, HttpResponse.BodyHandlers.ofString()).body());
} }""",
    "fetch.c": r"""#include <netdb.h>
#include <stdio.h>
#include <unistd.h>
int main(int argc, char **argv) {
    struct addrinfo *found, hints = {.ai_socktype = SOCK_STREAM};
    if (getaddrinfo("site.test", argv[1], &hints, &found)) return 1;
    int fd = socket(found->ai_family, SOCK_STREAM, 0);
    if (connect(fd, found->ai_addr, found->ai_addrlen)) return 1;
    dprintf(fd, "GET /file HTTP/1.0\r\nHost: site.test\r\n\r\n");
    for (char byte; read(fd, &byte, 1) == 1;) putchar(byte);
}""",
}

PREPARE = """
openssl req -x509 -newkey rsa:2048 -nodes -subj /CN=site.test -addext subjectAltName=DNS:site.test \
    -keyout tls.key -out project/ca.pem
ssh-keygen -qN '' -t ed25519 -f host_key && ssh-keygen -qN '' -t ed25519 -f project/key
(cd project && CGO_ENABLED=0 go build fetch.go)
git init -q source && echo payload | tee source/file > www/file && git -C source add file
git -C source -c user.name=Test -c user.email=test@example.org commit -m first
git clone --bare source www/repo.git && git -C www/repo.git update-server-info
"""


class Handler(http.server.SimpleHTTPRequestHandler):
    protocol_version = "HTTP/1.1"

    def log_message(self, *args: object) -> None:
        arrivals.append(args)

    def do_GET(self) -> None:
        if self.path != "/socket":
            return super().do_GET()
        key = self.headers["Sec-WebSocket-Key"] + "258EAFA5-E914-47DA-95CA-C5AB0DC85B11"
        self.send_response(101)
        self.send_header("Upgrade", "websocket")
        self.send_header("Connection", "Upgrade")
        self.send_header("Sec-WebSocket-Accept", base64.b64encode(hashlib.sha1(key.encode()).digest()).decode())
        self.end_headers()
        length, mask = self.rfile.read(2)[1] & 127, self.rfile.read(4)
        text = bytes(byte ^ mask[index % 4] for index, byte in enumerate(self.rfile.read(length)))
        self.wfile.write(bytes([0x81, length]) + text[::-1])
        self.close_connection = True


def start_web(root: Path, secure: bool) -> int:
    server = http.server.ThreadingHTTPServer(("127.0.0.1", 0), lambda *args: Handler(*args, directory=str(root / "www")))
    if secure:
        context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
        context.load_cert_chain(root / "project/ca.pem", root / "tls.key")
        server.socket = context.wrap_socket(server.socket, server_side=True)
    threading.Thread(target=server.serve_forever, daemon=True).start()
    return server.server_port


def start_ssh(root: Path) -> int:
    """Runs sshd for each connection, as the current user, with a scratch key that can only fetch."""
    listener = socket.create_server(("127.0.0.1", 0))
    key = (root / "project/key.pub").read_text()
    (root / "authorized").write_text(f'restrict,command="git-upload-pack {root}/www/repo.git" {key}')
    settings = [f"AuthorizedKeysFile={root}/authorized", "StrictModes=no", "PasswordAuthentication=no"]
    command = ["/usr/sbin/sshd", "-iq", "-f/dev/null", f"-h{root}/host_key", *(f"-o{setting}" for setting in settings)]

    def serve() -> None:
        while True:
            with listener.accept()[0] as peer:
                arrivals.append(peer)
                subprocess.run(command, stdin=peer.fileno(), stdout=peer.fileno(), check=False)

    threading.Thread(target=serve, daemon=True).start()
    return int(listener.getsockname()[1])


def tarball(files: dict[str, str]) -> bytes:
    buffer = io.BytesIO()
    with tarfile.open(fileobj=buffer, mode="w:gz") as archive:
        for name, text in files.items():
            entry = tarfile.TarInfo(name)
            entry.size = len(text)
            archive.addfile(entry, io.BytesIO(text.encode()))
    return buffer.getvalue()


def publish_packages(www: Path, url: str) -> None:
    def put(path: str, content: bytes | object) -> None:
        (www / path).parent.mkdir(parents=True, exist_ok=True)
        (www / path).write_bytes(content if isinstance(content, bytes) else json.dumps(content).encode())

    with zipfile.ZipFile(wheel := io.BytesIO(), "w") as archive:
        archive.writestr("demo.py", "print('payload')")
        archive.writestr("demo-1.0.dist-info/METADATA", "Metadata-Version: 2.1\nName: demo\nVersion: 1.0\n")
        archive.writestr("demo-1.0.dist-info/WHEEL", "Wheel-Version: 1.0\nRoot-Is-Purelib: true\nTag: py3-none-any\n")
        archive.writestr("demo-1.0.dist-info/RECORD", "")
    put("simple/demo/demo-1.0-py3-none-any.whl", wheel.getvalue())

    package = {"name": "demo", "version": "1.0.0"}
    put("demo.tgz", tarball({"package/package.json": json.dumps(package), "package/index.js": "console.log('payload')"}))
    versions = {"1.0.0": {**package, "dist": {"tarball": f"{url}/demo.tgz"}}}
    put("npm/demo", {"name": "demo", "dist-tags": {"latest": "1.0.0"}, "versions": versions})

    manifest, code = '[package]\nname = "demo"\nversion = "1.0.0"', 'pub fn say() { println!("payload") }'
    crate = tarball({"demo-1.0.0/Cargo.toml": manifest, "demo-1.0.0/src/lib.rs": code})
    put("demo/1.0.0/download", crate)
    put("crates/config.json", {"dl": url})
    checksum = hashlib.sha256(crate).hexdigest()
    put("crates/de/mo/demo", {"name": "demo", "vers": "1.0.0", "deps": [], "features": {}, "cksum": checksum})


def main(usrun: str, names: list[str], root: Path) -> bool:
    for folder in "www", "project", "home":
        (root / folder).mkdir()
    for name, text in SOURCES.items():
        (root / "project" / name).write_text(text)
    sysroot = subprocess.check_output(["rustc", "--print", "sysroot"], text=True).strip()
    environment = {"PATH": f"{sysroot}/bin:{os.environ['PATH']}", "HOME": f"{root}/home", "USRUN_HOME": f"{root}/state"}
    subprocess.run(["sh", "-ec", PREPARE], cwd=root, env=environment, check=True, capture_output=True)
    ports = plain, secure, ssh = start_web(root, False), start_web(root, True), start_ssh(root)
    environment |= {"HTTP": f"http://site.test:{plain}", "HTTPS": f"https://site.test:{secure}"}
    environment["SSH"] = f"ssh://{pwd.getpwuid(os.getuid()).pw_name}@site.test:{ssh}/repo.git"
    publish_packages(root / "www", environment["HTTPS"])

    def run(script: str, rules: list[str]) -> tuple[subprocess.CompletedProcess[str], float]:
        arrivals.clear()
        options = ["--discard", "--show", sysroot, "--add-host", "site.test:127.0.0.1", *rules]
        command, start = [usrun, *options, "--", "bash", "-o", "pipefail", "-c", script], time.monotonic()
        result = subprocess.run(command, cwd=root / "project", env=environment, input="", capture_output=True, text=True, timeout=300, check=False)
        return result, time.monotonic() - start

    all_good = True
    for name in names:
        refused, refusal_seconds = run(CLIENTS[name], [])
        fails = refused.returncode != 0 and "--allow-net site.test" in refused.stderr and not arrivals
        allowed, seconds = run(CLIENTS[name], [f"--allow-net=site.test:{port}" for port in ports])
        is_good = fails and refusal_seconds < PROMPT_SECONDS and (allowed.returncode, allowed.stdout.strip()) == (0, "payload")
        print(f"{name:10}{'ok' if is_good else 'FAILED':8}allowed {seconds:5.1f} s, refused {refusal_seconds:5.1f} s", flush=True)
        if not is_good:
            print(f"--- allowed\n{allowed.stdout}{allowed.stderr}--- refused\n{refused.stdout}{refused.stderr}")
        all_good &= is_good
    return all_good


if __name__ == "__main__":
    if len(sys.argv) < 2 or not shutil.which(sys.argv[1]) or set(sys.argv[2:]) - set(CLIENTS):
        sys.exit(f"{__doc__}\nClients: {' '.join(CLIENTS)}")
    with tempfile.TemporaryDirectory() as scratch:
        sys.exit(not main(os.path.abspath(shutil.which(sys.argv[1]) or ""), sys.argv[2:] or list(CLIENTS), Path(scratch)))
