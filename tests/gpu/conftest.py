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


@pytest.fixture
def in_each_schedule(retune):
    """Runs an attention call as a large batch would, as a small one, and as a tiny one."""
    from hybridattn.ops.attention.triton import forward

    size_waves = forward.size_waves

    def run_as(run, few, halved):
        def sized(tiling, *sizes):
            programs = {"few_programs": few, "halved_programs": halved if tiling.halved_programs else 0}
            return size_waves(tiling._replace(**programs), *sizes)

        retune(forward, "size_waves", sized)
        return run()

    return lambda run: [run_as(run, *programs) for programs in [(0, 0), (2**20, 0), (2**20, 2**20)]]
