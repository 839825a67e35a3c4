"""How a call fails."""

import json


class UsrunError(Exception):
    """The server refused a request, or could not be reached.

    `code` is the server's, such as `not_found` or `quota`, or else `unreachable`. For a file
    operation, `errno` names Linux's error, such as `EISDIR`.
    """

    def __init__(self, message: str, code: str = "unreachable", errno: str | None = None) -> None:
        super().__init__(message)
        self.code = code
        self.errno = errno


def refusal(status: int, body: bytes | bytearray) -> UsrunError:
    try:
        problem = json.loads(body)
        return UsrunError(problem["message"], problem["code"], problem.get("errno"))
    except (ValueError, KeyError, TypeError):
        return UsrunError(f"something other than usrun answered with {status}: {body[:200]!r}")
