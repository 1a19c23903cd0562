"""On a GPU that the kernels cannot be assembled for, the ops refuse by name."""

import pytest
import torch
from torch._subclasses import FakeTensorMode

import hybridattn
from hybridattn.backends.triton import support


@pytest.fixture
def norm_on(monkeypatch):
    def run(capability, hip=None, backend=None):
        monkeypatch.setattr(torch.version, "hip", hip)
        monkeypatch.setattr(torch.cuda, "get_device_capability", lambda _: capability)
        support._why_unsupported.cache_clear()
        with FakeTensorMode():
            x, weight = torch.empty(1, 2, 3, 8, device="cuda"), torch.empty(8, device="cuda")
            return hybridattn.gated_rms_norm(x, x, weight, backend=backend)

    yield run
    support._why_unsupported.cache_clear()


@pytest.mark.parametrize("named", [None, "triton"])
@pytest.mark.parametrize(
    ("capability", "hip", "reason"),
    [((7, 5), None, "is sm_75.*sm_80 or newer"), ((7, 0), None, "is sm_70"), ((9, 4), "7.0", "an AMD GPU")],
)
def test_old_cards_and_amd_gpus_are_refused(norm_on, capability, hip, reason, named):
    with pytest.raises(ValueError, match=reason):
        norm_on(capability, hip, named)


@pytest.mark.parametrize("capability", [(8, 0), (12, 0)])
def test_newer_cards_are_served(norm_on, capability):
    assert norm_on(capability).is_cuda


def test_a_missing_triton_is_named(norm_on, monkeypatch):
    monkeypatch.setattr(support, "find_spec", lambda _: None)
    with pytest.raises(ValueError, match="Triton is not installed"):
        norm_on((9, 0))
