"""A web server on the loopback that appends each request to a log: server.py LOG [CERT KEY]."""

import ssl
import sys
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

released = threading.Event()


class Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"

    def answer(self) -> None:
        body = self.rfile.read(int(self.headers.get("Content-Length", 0))).decode()
        key = self.headers.get("Authorization", "")
        if self.path.startswith("/headers"):
            body = " ".join(name for name, value in self.headers.items() if "dummy" in value)
        host = self.headers["Host"].split(":")[0]
        with open(sys.argv[1], "a") as log:
            print(f"{self.command} {host}{self.path} {key} {body}".strip(), file=log)
        if self.path == "/socket":
            self.wfile.write(b"HTTP/1.1 101 OK\r\nConnection: upgrade\r\nUpgrade: websocket\r\n\r\n")
            self.wfile.write(self.rfile.readline().upper() + f"{key}\n".encode())
            self.close_connection = True
            return
        self.send_response(200)
        self.send_header("Transfer-Encoding", "chunked")
        self.send_header("X-Echo", key)
        self.end_headers()
        if self.path == "/stream":
            self.send_piece("first\n")
            released.wait()
        elif self.path == "/release":
            released.set()
        self.send_piece(f"{key}\n" if self.path == "/echo" else "ok\n")
        self.send_piece("")

    do_GET = do_POST = do_DELETE = answer

    def send_piece(self, text: str) -> None:
        self.wfile.write(f"{len(text):x}\r\n{text}\r\n".encode())

    def log_message(self, format: str, *args: object) -> None:
        pass


server = ThreadingHTTPServer(("127.0.0.1", 0), Handler)
if sys.argv[2:]:
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    context.load_cert_chain(*sys.argv[2:])
    server.socket = context.wrap_socket(server.socket, server_side=True)
print(server.server_port, flush=True)
server.serve_forever()
