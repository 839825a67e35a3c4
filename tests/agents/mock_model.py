"""A model server on loopback that has an agent run one shell command, the first argument.

It prints its port, and then the credential of each request that it answers. It speaks Anthropic's
Messages API and OpenAI's Responses API, and says DONE once a request holds the command's result.
"""

import json
import sys
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from typing import Any

Json = dict[str, Any]
COMMAND = sys.argv[1]


def messages(request: Json) -> list[Json]:
    contents = [message["content"] for message in request["messages"]]
    blocks = [block for content in contents if isinstance(content, list) for block in content]
    has_result = any(block["type"] == "tool_result" for block in blocks)
    has_shell = any(tool["name"] == "Bash" for tool in request.get("tools", []))
    block: Json = {"type": "text", "text": ""}
    delta, stop = {"type": "text_delta", "text": "DONE"}, "end_turn"
    if has_shell and not has_result:
        block = {"type": "tool_use", "id": "toolu_1", "name": "Bash", "input": {}}
        delta = {"type": "input_json_delta", "partial_json": json.dumps({"command": COMMAND})}
        stop = "tool_use"
    usage = {"input_tokens": 1, "output_tokens": 1}
    head = {"id": f"msg_{stop}", "type": "message", "role": "assistant", "model": request["model"]}
    return [
        {"type": "message_start", "message": {**head, "content": [], "usage": usage}},
        {"type": "content_block_start", "index": 0, "content_block": block},
        {"type": "content_block_delta", "index": 0, "delta": delta},
        {"type": "content_block_stop", "index": 0},
        {"type": "message_delta", "delta": {"stop_reason": stop}, "usage": usage},
        {"type": "message_stop"},
    ]


def responses(request: Json) -> list[Json]:
    item: Json = {"type": "function_call", "call_id": "call_1", "name": "exec_command"}
    item["arguments"] = json.dumps({"cmd": COMMAND})
    if any(given.get("type", "").endswith("_call_output") for given in request["input"]):
        done = [{"type": "output_text", "text": "DONE"}]
        item = {"type": "message", "role": "assistant", "content": done}
    return [
        {"type": "response.output_item.done", "item": item},
        {"type": "response.completed", "response": {"id": "resp_1"}},
    ]


class Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"

    def do_POST(self) -> None:
        body = self.rfile.read(int(self.headers["Content-Length"]))
        route = {"/v1/messages": messages, "/v1/responses": responses}.get(self.path.split("?")[0])
        if route is None:
            return self.send_error(404)
        print(self.headers["X-Api-Key"] or self.headers["Authorization"], flush=True)
        events = route(json.loads(body))
        reply = "".join(f"event: {e['type']}\ndata: {json.dumps(e)}\n\n" for e in events).encode()
        self.send_response(200)
        self.send_header("Content-Type", "text/event-stream")
        self.send_header("Content-Length", str(len(reply)))
        self.end_headers()
        self.wfile.write(reply)


server = ThreadingHTTPServer(("127.0.0.1", 0), Handler)
print(server.server_port, flush=True)
server.serve_forever()
