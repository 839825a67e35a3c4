"""A model server on loopback that has an agent run one shell command, the first argument.

It prints its port, and then the credential of each request that it answers. It speaks the APIs of
Anthropic, OpenAI and Gemini, and says DONE once a request holds the command's result. An agent
that has no tools but asks for whole files gets the second argument. Anthropic's API gives
the lines of the first one by one.
"""

import json
import sys
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from typing import Any
from urllib.parse import parse_qs, urlsplit

Json = dict[str, Any]
COMMAND, LISTING = sys.argv[1:3]
SHELLS = {"bash", "shell", "run_shell_command", "developer__shell", "mcp__usrun__run"}


def shell_call(tools: list[Json]) -> tuple[str, Json] | None:
    """The name of the agent's shell tool, and arguments that satisfy its schema."""
    for tool in tools:
        if tool.get("name", "").lower() in SHELLS:
            names = ("input_schema", "parameters", "parametersJsonSchema")
            schema = next(tool[name] for name in names if name in tool)
            needs_words = "description" in schema.get("required", [])
            return tool["name"], {"command": COMMAND} | ({"description": "-"} if needs_words else {})
    return None


def messages(request: Json) -> list[Json]:
    contents = [message["content"] for message in request["messages"]]
    blocks = [block for content in contents if isinstance(content, list) for block in content]
    results = sum(block["type"] == "tool_result" for block in blocks)
    commands = COMMAND.splitlines()
    block: Json = {"type": "text", "text": ""}
    delta, stop = {"type": "text_delta", "text": "DONE"}, "end_turn"
    if (call := shell_call(request.get("tools", []))) and results < len(commands):
        block = {"type": "tool_use", "id": f"toolu_{results}", "name": call[0], "input": {}}
        given = call[1] | {"command": commands[results]}
        delta = {"type": "input_json_delta", "partial_json": json.dumps(given)}
        stop = "tool_use"
    usage = {"input_tokens": 1, "output_tokens": 1}
    head = {"id": f"msg_{results}", "type": "message", "role": "assistant"}
    head["model"] = request["model"]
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


def plain_answer(request: Json) -> str:
    return LISTING if "*file listing*" in json.dumps(request) else "DONE"


def completions(request: Json) -> list[Json]:
    has_result = any(message["role"] == "tool" for message in request["messages"])
    tools = [tool.get("function", {}) for tool in request.get("tools", [])]
    delta: Json = {"role": "assistant", "content": plain_answer(request)}
    stop = "stop"
    if (call := shell_call(tools)) and not has_result:
        function = {"name": call[0], "arguments": json.dumps(call[1])}
        calls = [{"index": 0, "id": "call_1", "type": "function", "function": function}]
        delta, stop = {"role": "assistant", "tool_calls": calls}, "tool_calls"
    head = {"id": stop, "object": "chat.completion.chunk", "created": 1, "model": request["model"]}
    usage = {"prompt_tokens": 1, "completion_tokens": 1, "total_tokens": 2}
    return [
        {**head, "choices": [{"index": 0, "delta": delta, "finish_reason": None}]},
        {**head, "choices": [{"index": 0, "delta": {}, "finish_reason": stop}], "usage": usage},
    ]


def generated(request: Json) -> list[Json]:
    parts = [part for content in request["contents"] for part in content["parts"]]
    has_result = any("functionResponse" in part for part in parts)
    groups = request.get("tools", [])
    tools = [tool for group in groups for tool in group.get("functionDeclarations", [])]
    part: Json = {"text": plain_answer(request)}
    if (call := shell_call(tools)) and not has_result:
        part = {"functionCall": {"name": call[0], "args": call[1]}}
    candidate = {"content": {"role": "model", "parts": [part]}, "finishReason": "STOP"}
    usage = {"promptTokenCount": 1, "candidatesTokenCount": 1, "totalTokenCount": 2}
    return [{"candidates": [candidate], "usageMetadata": usage}]


ROUTES = {
    "/messages": messages,
    "/responses": responses,
    "/chat/completions": completions,
    ":streamGenerateContent": generated,
}


def frame(event: Json) -> str:
    name = f"event: {event['type']}\n" if "type" in event else ""
    return f"{name}data: {json.dumps(event)}\n\n"


class Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"

    def do_POST(self) -> None:
        body = self.rfile.read(int(self.headers["Content-Length"]))
        url = urlsplit(self.path)
        route = next((route for end, route in ROUTES.items() if url.path.endswith(end)), None)
        if route is None:
            return self.send_error(404)
        headers = [self.headers[name] for name in ("X-Api-Key", "X-Goog-Api-Key", "Authorization")]
        print(*filter(None, headers), *parse_qs(url.query).get("key", []), flush=True)
        end = "data: [DONE]\n\n" if route is completions else ""
        reply = ("".join(map(frame, route(json.loads(body)))) + end).encode()
        self.send_response(200)
        self.send_header("Content-Type", "text/event-stream")
        self.send_header("Content-Length", str(len(reply)))
        self.end_headers()
        self.wfile.write(reply)


server = ThreadingHTTPServer(("127.0.0.1", 0), Handler)
print(server.server_port, flush=True)
server.serve_forever()
