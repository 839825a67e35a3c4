"""A backend for LangChain's deepagents."""

from deepagents.backends.protocol import ExecuteResponse, FileDownloadResponse, FileUploadResponse
from deepagents.backends.sandbox import BaseSandbox

from . import Sandbox, UsrunError

LONGEST_TIMEOUT = 604_800
FILE_ERRORS = {
    "ENOENT": "file_not_found",
    "EACCES": "permission_denied",
    "EPERM": "permission_denied",
    "EROFS": "permission_denied",
    "EISDIR": "is_directory",
    "ENOTDIR": "invalid_path",
    "ENAMETOOLONG": "invalid_path",
}


def _check_absolute(path: str) -> None:
    if not path.startswith("/"):
        raise UsrunError("the path must be absolute", "invalid")


def _file_error(error: UsrunError) -> str:
    if error.code == "invalid":
        return "invalid_path"
    return FILE_ERRORS.get(error.errno or "", str(error))


class UsrunBackend(BaseSandbox):
    """Gives an agent `sandbox`, which stays yours to close. Its file tools need python3 inside.

    `timeout` is the seconds that a command gets unless the agent says otherwise, and `user` is who
    the agent is.
    """

    def __init__(self, sandbox: Sandbox, *, timeout: int = 1800, user: str | None = None) -> None:
        self.sandbox = sandbox
        self._timeout = timeout
        self._user = user

    @property
    def id(self) -> str:
        return self.sandbox.name

    def execute(self, command: str, *, timeout: int | None = None) -> ExecuteResponse:
        seconds = self._timeout if timeout is None else timeout
        seconds = min(seconds or LONGEST_TIMEOUT, LONGEST_TIMEOUT)
        result = self.sandbox.run(f"exec 2>&1; {command}", timeout=seconds, user=self._user)
        output = result.stdout + result.stderr
        if result.error or result.killed_by:
            output += f"\n[usrun: {result.error or f'killed by: {result.killed_by}'}]"
        return ExecuteResponse(output, result.exit_code, result.truncated)

    def upload_files(self, files: list[tuple[str, bytes]]) -> list[FileUploadResponse]:
        return [self._upload(path, content) for path, content in files]

    def download_files(self, paths: list[str]) -> list[FileDownloadResponse]:
        return [self._download(path) for path in paths]

    def _upload(self, path: str, content: bytes) -> FileUploadResponse:
        try:
            _check_absolute(path)
            self.sandbox.write(path, content, user=self._user)
        except UsrunError as error:
            return FileUploadResponse(path, _file_error(error))
        return FileUploadResponse(path)

    def _download(self, path: str) -> FileDownloadResponse:
        try:
            _check_absolute(path)
            return FileDownloadResponse(path, self.sandbox.read_bytes(path, user=self._user))
        except UsrunError as error:
            return FileDownloadResponse(path, error=_file_error(error))
