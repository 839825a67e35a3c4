"""Uses each tool of the server that its arguments start, through the official MCP client."""

import asyncio
import os
import sys

from mcp import ClientSession, StdioServerParameters
from mcp.client.stdio import stdio_client


async def main() -> None:
    server = StdioServerParameters(command=sys.argv[1], args=sys.argv[2:], env=dict(os.environ))
    async with stdio_client(server) as streams, ClientSession(*streams) as session:
        await session.initialize()
        unused = {tool.name for tool in (await session.list_tools()).tools}

        async def call(name: str, **arguments: str) -> str:
            unused.discard(name)
            result = (await session.call_tool(name, arguments)).model_dump(by_alias=True)
            assert not result["isError"], result
            return result["content"][0]["text"]

        await call("edit_file", path="notes.txt", old_text="old", new_text="new")
        await call("checkpoint", label="edited")
        await call("write_file", path="stray", content="text")
        assert await call("run", command="cat stray; rm notes.txt") == "text"
        assert "edited" in await call("history")
        await call("rewind", to="edited")
        assert await call("read_file", path="notes.txt") == "new\n"
        assert (await call("diff")).endswith("-old\n+new\n")
        assert not unused, unused
    print("DONE")


asyncio.run(main())
