"""The sandbox suite of langchain-tests."""

from collections.abc import Iterator

import pytest
from langchain_tests.integration_tests import SandboxIntegrationTests

from usrun import Sandbox
from usrun.deepagents import UsrunBackend

# The suite lags behind the protocol of deepagents 0.7, whose own code does these operations.
ABSOLUTE = "it expects relative paths from glob, and deepagents requires absolute ones"
EXPECTED_FAILURES = {
    "test_glob": ABSOLUTE,
    "test_glob_basic_pattern": ABSOLUTE,
    "test_glob_hidden_files_explicitly": ABSOLUTE,
    "test_glob_with_character_class": ABSOLUTE,
    "test_glob_with_question_mark": ABSOLUTE,
    "test_glob_with_directories": "it expects folders from glob, and deepagents matches only files",
    "test_write_existing_file_fails": "in deepagents, write now replaces a file",
}


@pytest.fixture(autouse=True)
def expected_failures(request: pytest.FixtureRequest) -> None:
    if reason := EXPECTED_FAILURES.get(request.node.originalname):
        request.applymarker(pytest.mark.xfail(reason=reason, strict=True))


class TestBackend(SandboxIntegrationTests):
    @pytest.fixture(scope="class")
    def sandbox(self) -> Iterator[UsrunBackend]:
        with Sandbox.create() as sandbox:
            # Two cases run `python`, and one needs a user whom permissions stop.
            sandbox.run("ln -s $(command -v python3) /usr/local/bin/python; chown nobody .")
            yield UsrunBackend(sandbox, user="nobody")
