"""`write_cache`: new rows into their slots."""

from typing import Any

import numpy as np
import torch
from torch import Tensor

from hybridattn.ops.attention.api import Rows, halves
from hybridattn.ops.common import checks
from hybridattn.ops.common.dispatch import Backend, Operator, choose_backend
from hybridattn.ops.rows.fp8 import LOST_GRADIENTS, infer_latent_dim

_FEW_SLOTS = 256


def write_cache(cache: Tensor, rows: Rows, slots: Tensor, *, backend: Backend | None = None) -> None:
    """Writes `rows[t]` to slot `slots[t]` of `cache`, rounding to the cache's dtype.

    Args:
        cache: [pages,page_size,D], or uint8 [pages,page_size,fp8_row_bytes(R, P)] to quantise to FP8.
        rows: [T,D], or a (latent, rope) pair.
        slots: [T], each `page * page_size + offset`. Slot -1 is padding and writes nothing.
    """
    shape = checks.leading("cache", cache, "pages,page_size,D", (*checks.FLOATS, torch.uint8))
    rows, rope = halves("rows", rows)
    tokens, width = checks.leading("rows", rows, "T,D")
    checks.expect("rows", rows, (tokens, width), checks.FLOATS, cache.device)
    if rope is not None:
        rope_dim = checks.leading("rows' rope half", rope, "T,P")[1]
        checks.expect("rows' rope half", rope, (tokens, rope_dim), (rows.dtype,), cache.device)
        width += rope_dim
    checks.expect("slots", slots, (tokens,), checks.INDICES, cache.device)
    checks.writable("cache", cache)
    if cache.dtype is torch.uint8:
        latent_dim = infer_latent_dim("cache", cache, width)
        if rope is None and latent_dim < width:
            rows, rope = rows[:, :latent_dim], rows[:, latent_dim:]
        if rows.shape[1] != latent_dim:
            raise ValueError(f"rows has a latent {rows.shape[1]} wide, but the cache's is {latent_dim} wide")
        wants_gradients = rows.requires_grad or (rope is not None and rope.requires_grad)
        if wants_gradients and torch.is_grad_enabled() and not torch.compiler.is_compiling():
            LOST_GRADIENTS.add(cache.untyped_storage())
    elif width != shape[2]:
        raise ValueError(f"rows is {width} wide, but cache is {shape[2]} wide")
    widest = cache if cache.dtype is torch.float64 else rows
    _WRITE(choose_backend(backend, widest), cache, _apart(rows, cache), _apart(rope, cache), slots)


def _apart(rows: Tensor | None, cache: Tensor) -> Tensor | None:
    """Copies rows that are a view of the cache, which a kernel could overwrite before it reads them."""
    if rows is None or torch.compiler.is_compiling():
        return rows
    return rows.clone() if torch._C._is_alias_of(rows, cache) else rows  # type: ignore[attr-defined]


def _check_values(cache: Tensor, _rows: Tensor, _rope: Any, slots: Tensor) -> None:
    capacity = cache.shape[0] * cache.shape[1]
    if slots.shape[0] > _FEW_SLOTS:
        # Python would take longer over a prompt's slots than the kernel does, so it only words the error.
        ordered = np.sort(slots.numpy())
        if ordered[0] >= -1 and ordered[-1] < capacity and np.diff(ordered[ordered >= 0]).all():
            return
    checks.check_slot_values("slots", slots.tolist(), capacity)


# For an FP8 cache, `rows` is exactly the latent. Each scale is the smallest power of two, and at least
# 2**-126, that brings its group within e4m3's range; values round to nearest even.
_WRITE = Operator(
    "write_cache",
    "Tensor(a!) cache, Tensor rows, Tensor? rope, Tensor slots",
    results=0,
    module="cache_write.{}",
    allocate=lambda *_: (),
    check_values=_check_values,
)
