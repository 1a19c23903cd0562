"""The projection kernel against float64, and the calls that it leaves to PyTorch."""

import pytest
import torch
import torch.nn.functional as F
from support import ops_called

from hybridattn.ops.linear import api
from hybridattn.ops.linear.api import joined_linear, linear, linear_per_head

TOKENS = [(0, 3), (1, 1), (3, 2), (1, 7), (1, 9), (4, 4), (5, 5), (1, 45), (2, 130), (1, 733)]


@pytest.fixture(autouse=True)
def every_size_takes_the_kernel(monkeypatch):
    torch.manual_seed(0)
    monkeypatch.setattr(api, "_TAKES_ANY_SIZE", True)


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


@pytest.mark.parametrize("tokens", TOKENS)
@pytest.mark.parametrize("outputs", [(5,), (700, 3, 64), (33, 0, 1, 96, 200, 16)])
def test_joined_weights(tokens, outputs, dtype):
    x, weights = torch.randn(*tokens, 64).to(dtype), [torch.randn(count, 64).to(dtype) for count in outputs]
    assert_rounds_like(joined_linear(x, weights), x.double() @ torch.cat(weights).double().T)


@pytest.mark.parametrize("tokens", [3, 10, 50])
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


@pytest.mark.parametrize("shape", [(5, 64), (2, 3, 4, 64), (2, 1, 2, 9, 64), (64,)])
def test_any_number_of_leading_axes(shape):
    x, weight = torch.randn(shape), torch.randn(6, 64)
    assert_rounds_like(linear(x, weight), x.double() @ weight.double().T)


@pytest.mark.parametrize("tokens", [0, 3, 70])
@pytest.mark.parametrize("per_head", [False, True])
def test_gradients(tokens, per_head, dtype):
    shapes = [(2, tokens, 3, 37), (3, 48, 37)] if per_head else [(2, tokens, 37), (48, 37), 48]
    inputs = [torch.randn(shape).to(dtype).requires_grad_() for shape in shapes]
    wide = [x.detach().double().requires_grad_() for x in inputs]
    out = (linear_per_head if per_head else linear)(*inputs)
    exact = torch.einsum("bthi,hoi->btho", *wide) if per_head else F.linear(*wide)
    seed = torch.randn_like(out)
    assert runs_kernel(lambda: torch.autograd.grad(out, inputs, seed, retain_graph=True))
    for found, wanted in zip(torch.autograd.grad(out, inputs, seed), torch.autograd.grad(exact, wide, seed)):
        assert_rounds_like(found, wanted)


def test_second_derivatives():
    x, weight = torch.randn(1, 3, 16, requires_grad=True), torch.randn(5, 16, requires_grad=True)

    def penalty_gradient(project, x, weight):
        (slope,) = torch.autograd.grad(project(x, weight).square().sum(), x, create_graph=True)
        return torch.autograd.grad(slope.square().sum(), weight)[0]

    exact = penalty_gradient(F.linear, x.double(), weight.double())
    assert_rounds_like(penalty_gradient(linear, x, weight), exact)


@pytest.mark.parametrize("tokens", [2, 40])
def test_autocast_copies_no_weight(tokens):
    x, weight = torch.randn(1, tokens, 64).bfloat16(), torch.randn(48, 64).bfloat16().float()
    with torch.autocast("cpu"):
        assert "aten::_to_copy" not in ops_called(lambda: linear(x, weight))
        out = linear(x.float(), weight)
    assert out.dtype is torch.bfloat16
    assert_rounds_like(out, x.double() @ weight.double().T)


def test_unfit_operands_raise_as_in_pytorch():
    x, weight = torch.randn(1, 2, 8), torch.randn(4, 8)
    for unfit in [(weight[:, :7],), (weight.half(),), (weight, torch.zeros(3))]:
        with pytest.raises(RuntimeError):
            linear(x, *unfit)
