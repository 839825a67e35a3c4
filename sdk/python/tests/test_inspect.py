"""Inspect's self-check of a sandbox provider."""

from collections.abc import AsyncIterator

import pytest
from inspect_ai.util import SandboxEnvironment
from inspect_ai.util._sandbox.self_check import *

from usrun.inspect_ai import UsrunSandboxEnvironment

AS_ROOT = "commands are root, whom no permission stops"
EXPECTED_FAILURES = {
    "test_read_file_not_allowed": AS_ROOT,
    "test_write_text_file_without_permissions": AS_ROOT,
    "test_write_binary_file_without_permissions": AS_ROOT,
}


@pytest.fixture
async def sandbox_env(request: pytest.FixtureRequest) -> AsyncIterator[SandboxEnvironment]:
    if reason := EXPECTED_FAILURES.get(request.node.originalname):
        request.applymarker(pytest.mark.xfail(reason=reason, strict=True))
    environments = await UsrunSandboxEnvironment.sample_init("check", None, {})
    yield environments["default"]
    await UsrunSandboxEnvironment.sample_cleanup("check", None, environments, False)
