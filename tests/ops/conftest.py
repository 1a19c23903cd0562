"""Fixtures: `ops` is each back end, its three variants are some of them, and `dtype` is each input type."""

from pathlib import Path

import pytest
import torch
from support import DTYPES, IN_INTERPRETER, Ops, dtypes_of, interpreted

_FOLDER = Path(__file__).parent
_SERVES = {
    "kernels": lambda backend: backend != "reference",
    "native_kernels": lambda backend: backend != "reference" and not interpreted(backend),
    "cpu_kernels": lambda backend: backend == "cpu",
}


@pytest.fixture
def ops(backend):
    bound = Ops(backend)
    if bound.device == "cpu":
        yield bound
    else:
        with torch.device(bound.device):
            yield bound


@pytest.fixture
def kernels(ops):
    return ops


@pytest.fixture
def native_kernels(ops):
    return ops


@pytest.fixture
def cpu_kernels(ops):
    return ops


@pytest.fixture(params=DTYPES, ids=lambda dtype: str(dtype).removeprefix("torch."))
def dtype(request):
    return request.param


def pytest_configure(config):
    config.addinivalue_line(
        "markers", "interpret(**values): Triton's slow interpreter runs only these parameters"
    )


def pytest_collection_modifyitems(items):
    items[:] = [item for item in items if not item.path.is_relative_to(_FOLDER) or _applies(item)]


def _applies(item):
    if "ops" not in item.fixturenames:
        return True
    params = item.callspec.params
    backend = params["backend"]
    for marker in item.iter_markers("interpret") if interpreted(backend) else ():
        # The simulator is slow too, but only it can run bfloat16.
        kept = {name: values for name, values in marker.kwargs.items() if IN_INTERPRETER or name != "dtype"}
        if any(name in params and params[name] not in values for name, values in kept.items()):
            return False
    served = all(serves(backend) for fixture, serves in _SERVES.items() if fixture in item.fixturenames)
    return served and params.get("dtype", torch.float32) in dtypes_of(backend)
