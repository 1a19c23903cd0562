"""Fixtures: `ops` is each back end, `kernels` each but the reference, and `dtype` each input type."""

import pytest
import torch
from support import DTYPES, Ops, dtypes_of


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


@pytest.fixture(params=DTYPES, ids=lambda dtype: str(dtype).removeprefix("torch."))
def dtype(request):
    return request.param


def pytest_collection_modifyitems(items):
    items[:] = [item for item in items if _applies(item)]


def _applies(item):
    if "ops" not in getattr(item, "fixturenames", ()) or not hasattr(item, "callspec"):
        return True
    params = item.callspec.params
    if params.get("backend") == "reference" and "kernels" in item.fixturenames:
        return False
    return params.get("dtype", torch.float32) in dtypes_of(params.get("backend"))
