"""These tests need the environment that `make test-vllm` builds."""

import host  # noqa: F401 (it must precede vLLM)
import pytest

_COMPARED = []


@pytest.fixture
def report(request):
    return lambda line: _COMPARED.append(f"{request.node.name}: {line}")


def pytest_terminal_summary(terminalreporter):
    for line in _COMPARED:
        terminalreporter.write_line(line)
