"""The projection kernel against float64, and the calls that it leaves to PyTorch."""

import pytest
import torch
import torch.nn.functional as F
from support import ops_called

from hybridattn.ops.linear import api
from hybridattn.ops.linear.api import linear, linear_per_head

TOKENS = [(0, 3), (1, 1), (3, 2), (1, 9), (2, 130), (1, 733)]


@pytest.fixture(autouse=True)
def every_size_takes_the_kernel(monkeypatch):
    torch.manual_seed(0)
    monkeypatch.setattr(api, "_ANY_SIZE", api._DTYPES)


def assert_rounds_like(actual, exact):
    assert actual.shape == exact.shape
    bound = 1e-6 if actual.dtype is torch.float32 else torch.finfo(actual.dtype).eps / 2
    assert (actual - exact).norm() <= bound * exact.norm()


def runs_kernel(call):
    return "hybridattn::linear" in ops_called(call)


@pytest.mark.parametrize("tokens", TOKENS)
@pytest.mark.parametrize(("inputs", "outputs"), [(1, 1), (64, 48), (37, 5), (528, 20), (300, 1100)])
def test_linear(tokens, inputs, outputs, dtype):
    x, weight, bias = (
        torch.randn(shape).to(dtype) for shape in [(*tokens, inputs), (outputs, inputs), outputs]
    )
    assert_rounds_like(linear(x, weight), x.double() @ weight.double().T)
    assert_rounds_like(linear(x, weight, bias), F.linear(x.double(), weight.double(), bias.double()))


@pytest.mark.parametrize("tokens", TOKENS)
@pytest.mark.parametrize(("inputs", "outputs"), [(32, 80), (7, 19), (272, 32)])
@pytest.mark.parametrize("layout", ["rows", "columns", "strided"])
def test_views_of_a_weight_for_each_head(tokens, inputs, outputs, layout, dtype):
    whole = torch.full((3, 2 * outputs + inputs, 2 * inputs + outputs), torch.nan, dtype=dtype)
    weight = {
        "rows": whole[:, :outputs, :inputs],
        "columns": whole[:, :inputs, :outputs].mT,
        "strided": whole[:, : 2 * outputs : 2, : 2 * inputs : 2],
    }[layout].normal_()
    x = torch.randn(3, *tokens, inputs).to(dtype).permute(1, 2, 0, 3)
    assert_rounds_like(
        linear_per_head(x, weight), torch.einsum("bthi,hoi->btho", x.double(), weight.double())
    )


@pytest.mark.parametrize("tokens", [3, 50])
def test_nan_stays_in_its_token(tokens):
    x, weight = torch.randn(1, tokens, 64), torch.randn(40, 64)
    clean = linear(x, weight)
    x[0, 1, 5] = torch.nan
    out = linear(x, weight)
    assert (
        out[0, 1].isnan().all()
        and torch.equal(out[0, 2:], clean[0, 2:])
        and torch.equal(out[0, 0], clean[0, 0])
    )


def test_training_autocast_and_unfit_operands_stay_with_pytorch():
    x, weight = torch.randn(1, 2, 8), torch.nn.Parameter(torch.randn(4, 8))
    assert not runs_kernel(lambda: linear(x, weight).sum().backward())
    with torch.no_grad():
        assert runs_kernel(lambda: linear(x, weight))
        with torch.autocast("cpu"):
            assert linear(x, weight).dtype is torch.bfloat16
        assert linear(x[0], weight).shape == (2, 4)
        for unfit in (weight[:, :7], weight.half()):
            with pytest.raises(RuntimeError):
                linear(x, unfit)
        with pytest.raises(RuntimeError):
            linear(x, weight, torch.zeros(3))
