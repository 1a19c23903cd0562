"""`linear`: a layer's projections, on a CPU kernel where PyTorch's matmul is far from the machine's limit.

That is so for a few tokens, which a library made for large matrices serves well below the memory's speed,
and for 16-bit weights on x86 CPUs without bfloat16 instructions, where it is eight times slower than float32.
"""

import platform

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from hybridattn.ops.common.dispatch import Operator

_FEW_TOKENS = 16
_DTYPES = (torch.float32, torch.float16, torch.bfloat16)
# The dtypes in which the kernel takes any number of tokens. PyTorch has special instructions for the rest.
_ANY_SIZE: tuple[torch.dtype, ...] = ()
if platform.machine() == "x86_64" and not torch.cpu._is_amx_tile_supported():
    _ANY_SIZE = (torch.float32, torch.float16) if torch.cpu._is_avx512_bf16_supported() else _DTYPES
_PLAIN = (Tensor, nn.Parameter)


def linear(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """The same as `torch.nn.functional.linear`."""
    if x.ndim == 3 and weight.ndim == 2 and _suits_kernel(x, weight, bias):
        return _LINEAR("cpu", x, weight, bias)
    return F.linear(x, weight, bias)


def linear_per_head(x: Tensor, weight: Tensor) -> Tensor:
    """[B,T,H,I] through a weight [H,O,I] for each head, to [B,T,H,O]."""
    if _suits_kernel(x, weight, None):
        return _LINEAR("cpu", x, weight, None)
    batch, tokens, heads, width = x.shape
    product = torch.bmm(x.reshape(batch * tokens, heads, width).transpose(0, 1), weight.mT)
    return product.view(heads, batch, tokens, weight.shape[1]).permute(1, 2, 0, 3)


def _suits_kernel(x: Tensor, weight: Tensor, bias: Tensor | None) -> bool:
    """PyTorch keeps all else: training, autocast, tensor subclasses, and the errors of unfit operands."""
    dtype = x.dtype
    for tensor in (x, weight) if bias is None else (x, weight, bias):
        if not (type(tensor) in _PLAIN and tensor.is_cpu and tensor.dtype is dtype):
            return False
        if tensor.layout is not torch.strided or (tensor.requires_grad and torch.is_grad_enabled()):
            return False
    if x.is_nested or torch.is_autocast_enabled("cpu") or dtype not in _DTYPES:
        return False
    shape, weight_shape = x.shape, weight.shape
    return (
        shape[2:] == (*weight_shape[:-2], weight_shape[-1])
        and weight_shape[-1] > 0
        and (bias is None or bias.shape == weight_shape[:1])
        and (dtype in _ANY_SIZE or (not torch.compiler.is_compiling() and shape[0] * shape[1] <= _FEW_TOKENS))
    )


_LINEAR = Operator(
    "linear",
    "Tensor x, Tensor weight, Tensor? bias",
    results=1,
    module="linear.{}",
    allocate=lambda x, weight, _: (x.new_empty(*x.shape[:-1], weight.shape[-2]),),
)
