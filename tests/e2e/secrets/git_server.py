"""Git over HTTPS on the loopback, behind one Basic login: git_server.py ROOT LOGIN CERT KEY."""

import base64
import os
import ssl
import subprocess
import sys
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

ROOT, LOGIN = sys.argv[1:3]


class Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"

    def answer(self) -> None:
        body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        status, head, content = 401, b"WWW-Authenticate: Basic", b""
        if self.headers["Authorization"] == "Basic " + base64.b64encode(LOGIN.encode()).decode():
            path, _, query = self.path.partition("?")
            variables = {
                "GIT_PROJECT_ROOT": ROOT,
                "GIT_HTTP_EXPORT_ALL": "1",
                "REMOTE_USER": "me",
                "REQUEST_METHOD": self.command,
                "PATH_INFO": path,
                "QUERY_STRING": query,
                "CONTENT_TYPE": self.headers.get("Content-Type", ""),
            }
            backend = ["git", "http-backend"]
            reply = subprocess.check_output(backend, input=body, env=os.environ | variables)
            status, (head, _, content) = 200, reply.partition(b"\r\n\r\n")
        self.wfile.write(b"HTTP/1.1 %d -\r\nContent-Length: %d\r\n" % (status, len(content)))
        self.wfile.write(head + b"\r\n\r\n" + content)

    do_GET = do_POST = answer


server = ThreadingHTTPServer(("127.0.0.1", 0), Handler)
context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
context.load_cert_chain(*sys.argv[3:])
server.socket = context.wrap_socket(server.socket, server_side=True)
print(server.server_port, flush=True)
server.serve_forever()
