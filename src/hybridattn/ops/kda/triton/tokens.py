"""Reads the delta rule's per-token inputs, for all its Triton kernels."""

from typing import Any, NamedTuple

import triton
import triton.language as tl
from torch import Tensor

from hybridattn.backends.triton.batches import Batch, batch_of
from hybridattn.backends.triton.pools import Slots
from hybridattn.backends.triton.views import View, aligned, at, unseal, view
from hybridattn.ops.kda import call
from hybridattn.ops.kda.triton.gates import betas_of, gates_of
from hybridattn.ops.kda.triton.tiling import Tiling, tiling_for

NORM_EPSILON = tl.constexpr(1e-6)


class Tokens(NamedTuple):
    """What all launches of a call share."""

    k: Tensor  # which gives the device, and the batch's [B,T] axes
    cu_seqlens: Tensor | None
    batch: Batch
    tiling: Tiling
    arguments: dict[str, Any]  # by name, for each kernel that reads keys and gates


class Pass(NamedTuple):
    """What one pass over the tokens reads and fills. A reverse pass has gradients in their places."""

    values: Tensor | None  # in reverse, the output's gradient
    out: Tensor | None  # in reverse, v's gradient
    first_states: Tensor | None
    last_states: Tensor | None
    slots: Slots


def tokens_of(given: call.Tokens) -> Tokens:
    k, gates = given.k, gates_of(given)
    tiling, batch = tiling_for(k, given.v, gates.per_head.value), batch_of(k, given.cu_seqlens)
    arguments = {
        "q": None if given.q is None else view(aligned(given.q)),
        "k": view(aligned(k)),
        "g": gates,
        "beta": betas_of(given),
        "batch": batch,
        "scale": given.scale,
        "l2norm": given.qk_l2norm,
        "tiling": tiling,
    }
    return Tokens(k, given.cu_seqlens, batch, tiling, arguments)


@triton.jit
def load_rows(
    tensor: View, rows: tl.tuple, channel: tl.tensor, width: tl.constexpr, widen: tl.constexpr = True
) -> tl.tensor:
    """A [token, channel] tile, zero past either end. `rows` is (batch row, tokens, head, mask)."""
    row, token, head, present = rows
    pointers = at(tensor, (row, token[:, None], head, channel[None, :]))
    tile = tl.load(pointers, present[:, None] & (channel < width)[None, :], 0.0)
    return tile.to(tl.float32) if widen else tile


@triton.jit
def inverse_norms(vectors: tl.tensor, l2norm: tl.constexpr) -> tl.tensor:
    """The factor that normalises each row, or ones."""
    factors = tl.full([vectors.shape[0]], 1, tl.float32)
    if l2norm:
        factors = tl.rsqrt(tl.sum(vectors * vectors, 1) + NORM_EPSILON)
    return factors


@triton.jit
def decay_terms(log_decay: tl.tensor) -> tl.tuple:
    """Two terms whose sum is `exp`. Near zero they are 1 and `exp - 1`, which keeps all of a tiny decay."""
    x, near_zero = tl.maximum(log_decay, -1.0), log_decay > -1 / 32
    series = x + x * x * (1 / 2 + x * (1 / 6 + x * (1 / 24)))
    return tl.where(near_zero, 1.0, tl.exp(log_decay)), tl.where(near_zero, series, 0.0)


@triton.jit
def decay_of(log_decay: tl.tensor) -> tl.tensor:
    """`exp`, correctly rounded near zero, where the GPU's own error would build up in a long-lived state."""
    leading, rest = decay_terms(log_decay)
    return leading + rest


@triton.jit
def scratch_rows(
    batch: Batch, row: tl.tensor, token: tl.tensor, head: tl.tensor, tiling: tl.constexpr
) -> tl.tensor:
    """The index of the first plane of each token in a contiguous [B,T,HV,planes,...] tensor."""
    return ((row * unseal(batch.tokens) + token) * tiling.heads + head) * tiling.planes
