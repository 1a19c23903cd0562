"""`write_cache`: new rows into their slots."""

import numpy as np
import torch
from torch import Tensor

from hybridattn.ops.cache_write.call import Call, Results
from hybridattn.ops.common import checks
from hybridattn.ops.common.dispatch import Backend, Operator, choose_backend, planned
from hybridattn.ops.common.overlap import refuse_self_overlap
from hybridattn.ops.rows.fp8 import LOST_GRADIENTS, expect_aligned, latent_dim_of
from hybridattn.ops.rows.operands import Rows, halves

_CACHE_DTYPES = (*checks.FLOATS, torch.uint8)
_FEW_SLOTS = 256

_fp8_latent_dim = planned(latent_dim_of)


def write_cache(cache: Tensor, rows: Rows, slots: Tensor, *, backend: Backend | None = None) -> None:
    """Writes `rows[t]` to slot `slots[t]` of `cache`, rounding to the cache's dtype.

    Args:
        cache: [pages,page_size,D], or uint8 [pages,page_size,fp8_row_bytes(R, P)] to quantise to FP8.
        rows: [T,D], or a (latent, rope) pair.
        slots: [T], each `page * page_size + offset`. Slot -1 is padding and writes nothing.
    """
    shape = checks.leading("cache", cache, "pages,page_size,D", _CACHE_DTYPES)
    device = cache.device
    rows, rope = halves("rows", rows)
    tokens, width = checks.leading("rows", rows, "T,D")
    if rows.device != device:
        checks.expect("rows", rows, (tokens, width), checks.FLOATS, device)
    if rope is not None:
        rope_dim = checks.leading("rows' rope half", rope, "T,P")[1]
        checks.expect("rows' rope half", rope, (tokens, rope_dim), (rows.dtype,), device)
        width += rope_dim
    checks.expect("slots", slots, (tokens,), checks.INDICES, device)
    checks.countable("rows", width)
    refuse_self_overlap("cache", cache)
    if cache.dtype is torch.uint8:
        expect_aligned("cache", cache)
        latent_dim = _fp8_latent_dim("cache", shape[2], width)
        if rope is None and latent_dim < width:
            rows, rope = rows.split_with_sizes((latent_dim, width - latent_dim), 1)
        if rows.shape[1] != latent_dim:
            raise ValueError(f"rows has a latent {rows.shape[1]} wide, but the cache's is {latent_dim} wide")
        wants_gradients = rows.requires_grad or (rope is not None and rope.requires_grad)
        if wants_gradients and torch.is_grad_enabled() and not torch.compiler.is_compiling():
            LOST_GRADIENTS.add(cache.untyped_storage())
    elif width != shape[2]:
        raise ValueError(f"rows is {width} wide, but cache is {shape[2]} wide")
    widest = cache if cache.dtype is torch.float64 else rows
    _WRITE(choose_backend(backend, widest), Call(cache, rows, rope, slots))


def _check_values(call: Call) -> None:
    slots, (pages, page_size, _) = call.slots, call.cache.shape
    capacity = pages * page_size
    if slots.shape[0] > _FEW_SLOTS:
        # A Python loop over a prompt's slots would outlast the kernel, so it runs only to describe a fault.
        ordered = np.sort(slots.numpy())
        if ordered[0] >= -1 and ordered[-1] < capacity and np.diff(ordered[ordered >= 0]).all():
            return
    checks.check_slot_values("slots", slots.tolist(), capacity)


_WRITE = Operator(
    "write_cache",
    Call,
    Results,
    module="cache_write.{}",
    allocate=lambda _: Results(),
    check_values=_check_values,
    writes="cache",
)
