"""`linear`: a model's projections, on a CPU kernel that reads the weight where it lies.

PyTorch's matmul copies a weight into its own layout at every call, which for a few tokens takes longer than
the product. On x86 CPUs without bfloat16 instructions its 16-bit matmul is also eight times slower.
"""

import platform
from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from hybridattn.ops.common.dispatch import Backend, Operator
from hybridattn.ops.common.modes import is_watched, unfollowed_mode
from hybridattn.ops.common.results import dense_like
from hybridattn.ops.linear.call import Call, JoinedCall, OuterCall, Results

_DTYPES = (torch.float32, torch.float16, torch.bfloat16)
_PLAIN = (Tensor, nn.Parameter)
# With AMX, and on Arm, PyTorch has matrix instructions that the kernel lacks. They win from a few tokens on.
_TAKES_ANY_SIZE = platform.machine() == "x86_64" and not torch.cpu._is_amx_tile_supported()
_FEW_TOKENS = 16


def linear(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """The same as `torch.nn.functional.linear`."""
    dtype = product_dtype(x, weight) if bias is None else product_dtype(x, weight, bias)
    if dtype is None or weight.ndim != 2 or not _fit(x, weight, bias) or not suits_size(x):
        return F.linear(x, weight, bias)
    x = x if x.dtype is dtype else x.to(dtype)
    if x.ndim <= 3:
        return _LINEAR("cpu", Call(x, weight, bias)).out
    return _LINEAR("cpu", Call(x.flatten(0, -2), weight, bias)).out.unflatten(0, x.shape[:-1])


def joined_linear(x: Tensor, weights: Sequence[Tensor]) -> Tensor:
    """`linear` with checked weights joined along their outputs, without joining them. It has no gradient."""
    return _JOINED("cpu", JoinedCall(x, *weights)).out


def linear_per_head(x: Tensor, weight: Tensor) -> Tensor:
    """[B,T,H,I] through a weight [H,O,I] for each head, to [B,T,H,O]. The weight is never copied."""
    batch, tokens, heads, width = x.shape
    dtype = product_dtype(x, weight)
    if dtype is not None and weight.ndim == 3 and weight.shape[0] == heads and _fit(x, weight, None):
        return _LINEAR("cpu", Call(x if x.dtype is dtype else x.to(dtype), weight, None)).out
    product = torch.bmm(x.reshape(batch * tokens, heads, width).transpose(0, 1), weight.mT)
    return product.view(heads, batch, tokens, weight.shape[1]).permute(1, 2, 0, 3)


def product_dtype(*operands: Tensor) -> torch.dtype | None:
    """The dtype in which PyTorch would multiply these, or None if the CPU's kernels cannot take them.

    PyTorch keeps tensor subclasses, transforms and tracers, and raises its own errors for unfit operands.
    """
    dtype, mixed = operands[0].dtype, False
    for tensor in operands:
        if not (type(tensor) in _PLAIN and tensor.is_cpu and tensor.layout is torch.strided):
            return None
        if tensor.dtype is not dtype:
            mixed = True
            if tensor.dtype not in _DTYPES:
                return None
    if dtype not in _DTYPES or operands[0].is_nested or (is_watched() and unfollowed_mode()):
        return None
    if torch.is_autocast_enabled("cpu"):
        return torch.get_autocast_dtype("cpu")
    return None if mixed else dtype


def suits_size(x: Tensor) -> bool:
    return _TAKES_ANY_SIZE or (not torch.compiler.is_compiling() and x.shape[:-1].numel() <= _FEW_TOKENS)


def _fit(x: Tensor, weight: Tensor, bias: Tensor | None) -> bool:
    shape = weight.shape
    return x.ndim > 1 and x.shape[-1] == shape[-1] > 0 and (bias is None or bias.shape == shape[:1])


def _allocate(call: Call) -> Results:
    return Results(call.x.new_empty(*call.x.shape[:-1], call.weight.shape[-2]))


def _allocate_joined(call: JoinedCall) -> Results:
    outputs = sum([weight.shape[0] for weight in call[1:] if weight is not None])
    return Results(call.x.new_empty(*call.x.shape[:-1], outputs))


def multiply(x: Tensor, weight: Tensor) -> Tensor:
    """The kernel itself, for checked operands of any two dtypes. The result has that of `x`."""
    if not weight.shape[-1]:
        return x.new_zeros(*x.shape[:-1], weight.shape[-2])
    return _LINEAR("cpu", Call(x, weight, None)).out


def weight_gradient(weight: Tensor, grad: Tensor, x: Tensor, owners: Tensor | None = None) -> Tensor:
    """From a projection's input and its result's gradient. It lies by rows or columns as `weight` does."""
    if weight.stride(-2) < weight.stride(-1):
        return _OUTER("cpu", OuterCall(x, grad, owners, weight.mT)).out.mT
    return _OUTER("cpu", OuterCall(grad, x, owners, weight)).out


def _outer_gradient(_: Backend, call: OuterCall, _results: None, grads: Results) -> dict[str, Tensor]:
    """Without owners: the experts take their second derivatives from their reference."""
    return {"grad": multiply(call.x, grads.out), "x": multiply(call.grad, grads.out.mT)}


def _gradient(_: Backend, call: Call, _results: None, grads: Results) -> dict[str, Tensor]:
    """Both products are projections themselves, so they have gradients of their own."""
    x, weight, bias, grad = *call, grads.out
    found = {}
    if x.requires_grad:
        found["x"] = multiply(grad, weight.mT)
    if weight.requires_grad and weight.ndim == 2:
        found["weight"] = weight_gradient(weight, grad, x)
    elif weight.requires_grad:
        by_output = grad.flatten(0, 1).permute(2, 1, 0).contiguous()  # [O,H,tokens]
        found["weight"] = multiply(by_output[None], x.flatten(0, 1).permute(1, 2, 0))[0].transpose(0, 1)
    if bias is not None and bias.requires_grad:
        found["bias"] = grad.flatten(0, -2).sum(0)
    return found


_LINEAR = Operator("linear", Call, Results, module="linear.{}", allocate=_allocate, gradient=_gradient)
_OUTER = Operator(
    "outer_sums",
    OuterCall,
    Results,
    module="linear.{}",
    allocate=lambda call: Results(dense_like(call.weight)),
    gradient=_outer_gradient,
    forgets=("weight",),
)
_JOINED = Operator("joined_linear", JoinedCall, Results, module="linear.{}", allocate=_allocate_joined)
