"""Finds packed samples, however a collator marks them.

Each function returns *bounds*: where the samples start, counted through the whole batch, and then its end.
None means that every row is one sample.
"""

from typing import Any

import torch
from torch import Tensor
from torch._C import _functorch
from torch.fx.experimental.proxy_tensor import get_proxy_mode
from transformers.utils import is_tracing

_UNREADABLE = (
    "packed sequences cannot be kept apart in this trace or transform; pass one sequence in each row"
)


def is_continuous_batch(keywords: dict[str, Any]) -> bool:
    return "write_index" in keywords


def stated_bounds(keywords: dict[str, Any], batch: int, tokens: int) -> list[int] | None:
    """The bounds in `cu_seq_lens_q`, or else in `seq_idx`."""
    stated = keywords.get("cu_seq_lens_q")
    numbers: Any = keywords.get("seq_idx")
    if (stated is None and numbers is None) or is_continuous_batch(keywords):
        return None
    if stated is None:
        return _read(_changes(numbers.reshape(batch, tokens)))
    if not _is_readable(stated):
        if stated.numel() > batch + 1:
            raise ValueError(_UNREADABLE)
        return None
    bounds = stated.flatten().tolist()
    if bounds[:1] != [0] or bounds[-1] != batch * tokens or bounds != sorted(bounds):
        raise ValueError(f"cu_seq_lens_q must rise from 0 to the batch's {batch * tokens} tokens")
    bounds = sorted({*bounds, *range(0, batch * tokens, tokens)})
    return bounds if len(bounds) > batch + 1 else None


def text_positions(positions: Tensor | None) -> Tensor | None:
    """The [B,T] positions from which transformers reads packs, if there are any."""
    if positions is None or positions.ndim == 2:
        return positions
    # Multimodal positions have three axes of their own, which a row of text positions may precede.
    return positions[0] if positions.ndim == 3 and positions.shape[0] in (1, 4) else None


def position_bounds(positions: Tensor, batch: int) -> list[int] | None:
    """The bounds that transformers reads from [B,T] positions: wherever they do not rise by one."""
    return _read((positions.diff(dim=1, prepend=positions[:, :1] - 1) != 1).expand(batch, -1))


def implied_bounds(keywords: dict[str, Any], batch: int, tokens: int, *, cached: bool) -> list[int] | None:
    """The bounds that `position_ids` or a 2-D `attention_mask` imply. `cached` says that a cache is given."""
    mask, positions = keywords.get("attention_mask"), keywords.get("position_ids")
    if positions is not None and (
        positions.ndim < 2 or positions.shape[-2:] not in [(batch, tokens), (1, tokens)]
    ):
        positions = None
    text = text_positions(positions)
    if mask is None and not cached and text is not None:
        if not _is_readable(text):
            return _read(_restarts(text[None], None).expand(batch, -1))
        # With a cache, transformers reads a jump as a gap within one sequence. Only a drop marks a new one.
        steps = text.diff(dim=1)
        if not keywords["use_cache"] or (steps < 0).any() or _restarts(text[None], None).any():
            return position_bounds(text, batch)
        return None
    real = starts = None
    if mask is not None:
        numbers = mask[:, -tokens:]
        real = numbers != 0
        if not (mask.dtype is torch.bool or mask.is_floating_point()):
            # Some collators number the samples in the mask: 1, 1, 2, 2, 2, 0.
            starts = _changes(numbers.cummax(1).values) & (numbers > 1) & (real.cumsum(1) > 1)
    if positions is not None:
        restarts = _restarts(positions if text is None else text[None], real).expand(batch, -1)
        starts = restarts if starts is None else starts | restarts
    if starts is None:
        return None
    # Nothing else in such a call breaks the graph of `torch.compile`, so this does not either.
    bounds = _read(starts, in_graph=mask is not None or cached)
    return bounds if bounds is None or real is None else _padding_apart(starts, real)


def block_bounds(mask: Tensor, batch: int, tokens: int) -> list[int] | None:
    """The bounds of a block-diagonal 4-D mask: no later query sees a key before a sample's start."""
    if mask.shape[-2:] != (tokens, tokens):
        return None
    seen = (mask > torch.finfo(mask.dtype).min if mask.is_floating_point() else mask != 0).any(1)
    real = seen.diagonal(dim1=1, dim2=2)
    first = seen.to(torch.uint8).argmax(2).masked_fill(~real, tokens)
    reach = first.flip(1).cummin(1).values.flip(1)
    # transformers may let a padding token on the left see everything, but no later token sees it.
    attended = real & ~seen[:, :, -1]
    starts = real & (reach >= torch.arange(tokens, device=mask.device)) & (attended.cumsum(1) > attended)
    return _read(starts.expand(batch, -1), in_graph=True)


def _restarts(axes: Tensor, real: Tensor | None) -> Tensor:
    """[B,T]: where positions [A,B,T] return, on every axis, to the lowest that a real token has had.

    The tokens of an image repeat and go back on some axes, and padding holds anything.
    """
    highest, lowest = axes.amax(0), axes.amin(0)
    if real is not None:
        lowest = torch.where(real, lowest, highest.amax() + 1)
    floor = lowest.cummin(1).values.roll(1, 1)
    if real is None:
        return (highest <= floor) & (torch.arange(axes.shape[2], device=axes.device) > 0)
    return (highest <= floor) & real & (real.cumsum(1) > 1)


def _padding_apart(starts: Tensor, real: Tensor) -> list[int] | None:
    """Makes each run of padding a sample of its own."""
    edges = _changes(real)
    if (edges & real & ~starts & (real.cumsum(1) > 1)).any():
        raise ValueError("packed sequences cannot have padding inside a sequence")
    return _read(starts | edges)


def _changes(numbers: Tensor) -> Tensor:
    return numbers != torch.cat([numbers[:, :1], numbers[:, :-1]], 1)


def _is_readable(tensor: Tensor) -> bool:
    """Whether the host may look at the values. `torch.compile` allows it, by breaking the graph."""
    if torch.compiler.is_compiling():
        return not torch.compiler.is_exporting()
    traced = is_tracing(tensor) or get_proxy_mode() is not None
    return not (traced or tensor.is_meta or _unwrapped(tensor).ndim > tensor.ndim)


def _unwrapped(tensor: Tensor) -> Tensor:
    """`tensor` with the axes that `vmap` hides."""
    while not torch.compiler.is_compiling() and _functorch.is_functorch_wrapped_tensor(tensor):
        tensor = _functorch.get_unwrapped(tensor)
    return tensor


def _read(starts: Tensor, *, in_graph: bool = False) -> list[int] | None:
    """`starts` [B,T] marks each sample but a row's first. Where it cannot be read, a pack is an error."""
    if not _is_readable(starts) or (in_graph and torch.compiler.is_compiling()):
        torch._assert_async(~_unwrapped(starts).any(), _UNREADABLE)
        return None
    if not starts.any():
        return None
    firsts = starts | (torch.arange(starts.shape[1], device=starts.device) == 0)
    # Under a transform even a plain tensor's results are wrapped, and have no storage to list.
    return [*_unwrapped(firsts.flatten().nonzero()[:, 0]).tolist(), starts.numel()]
