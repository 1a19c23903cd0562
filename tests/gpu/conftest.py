import pytest
import torch
from support import Ops

from hybridattn.ops.common.dispatch import Operator


@pytest.fixture
def ops():
    """The Triton back end. New tensors are made on its device."""
    bound = Ops("triton")
    with torch.device(bound.device):
        yield bound


@pytest.fixture
def unchecked(monkeypatch):
    """Like GPU tensors, CPU tensors then reach the kernels without their values being checked."""
    monkeypatch.setattr(Operator, "_check", lambda *_: None)


@pytest.fixture
def retune(monkeypatch):
    """`monkeypatch.setattr` for what launchers read, and their plans would remember."""
    from hybridattn.backends.triton.plans import forget_plans

    def change(module, name, value):
        monkeypatch.setattr(module, name, value)
        forget_plans()

    yield change
    forget_plans()
