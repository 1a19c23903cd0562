"""A step's arrays on their way from the host to the tensors of its `Batch`."""

from collections.abc import Sequence
from functools import lru_cache
from itertools import accumulate
from math import prod
from typing import Any, NamedTuple

import numpy as np
import torch

from hybridattn.cache.batch import Batch, HostLengths, Lease, RowLayout
from hybridattn.cache.parts import Spacing
from hybridattn.cache.sizes import Sizes

Arrays = Sequence[np.ndarray | None]  # A `HostBatch`, followed by the `RowLayout` of each spacing.


class HostBatch(NamedTuple):
    """The first fields of `Batch`, as int32 arrays."""

    tokens: np.ndarray
    positions: np.ndarray
    row_slots: np.ndarray
    cu_seqlens: np.ndarray
    seq_lens: np.ndarray
    last_tokens: np.ndarray
    state_slots: np.ndarray
    fresh: np.ndarray
    page_table: np.ndarray
    save_slots: np.ndarray | None
    draft_slots: np.ndarray | None


_FIELDS, _LAYOUT_FIELDS = len(HostBatch._fields), len(RowLayout._fields)


def to_device(arrays: Arrays, device: torch.device) -> list[Any]:
    if device.type == "cpu":
        return [None if array is None else torch.from_numpy(array) for array in arrays]
    return _unpack(torch.from_numpy(_pack(arrays)).to(device, non_blocking=True), arrays)


def make_batch(
    tensors: list[Any], spacings: Sequence[Spacing], lengths: HostLengths | None, lease: Lease
) -> Batch:
    layouts, at = {}, _FIELDS
    for every, window in spacings:
        layouts[every, window] = RowLayout(*tensors[at : at + _LAYOUT_FIELDS])
        at += _LAYOUT_FIELDS
    return Batch(*tensors[:_FIELDS], layouts, lengths, lease)  # type: ignore[call-arg]


class BatchBuffers:
    """Tensors of fixed shapes and addresses, refilled for graph replay. See `HybridCache.buffers`."""

    @torch.inference_mode(False)
    def __init__(self, sizes: Sizes, tokens: int, sequences: int, pages: int, device: torch.device) -> None:
        self._sizes, self._room = sizes, {"tokens": tokens, "sequences": sequences, "pages": pages}
        padding = _padding(sizes, tokens, sequences + 1, pages)  # The last sequence is always padding.
        self._blank = _pack(padding)
        self._host = self._blank.copy()
        self._host_arrays = _unpack(self._host, padding)
        self._flat = torch.tensor(self._blank, device=device)
        self._tensors = _unpack(self._flat, padding)

    def check_room(self, sizes: Sizes, tokens: int, sequences: int, pages: int) -> None:
        if sizes is not self._sizes:
            raise ValueError("buffers were made by another cache")
        for (name, limit), needed in zip(self._room.items(), (tokens, sequences, pages)):
            if needed > limit:
                raise ValueError(f"the step needs room for {needed} {name}, but buffers have it for {limit}")

    def fill(self, arrays: Arrays) -> list[Any]:
        self._host[:] = self._blank
        for padded, array in zip(self._host_arrays, arrays):
            if array is not None:
                padded[tuple(map(slice, array.shape))] = array
        # The host's array is pageable, so it has been read when the call returns.
        self._flat.copy_(torch.from_numpy(self._host), non_blocking=True)
        return self._tensors


def _padding(sizes: Sizes, tokens: int, sequences: int, pages: int) -> Arrays:
    """A batch of padding only: its sequences have no keys and no slot."""
    nowhere, zeros, table = np.full(tokens, -1), np.zeros(sequences), np.zeros((sequences, pages))
    drafts = sizes.recurrent and sizes.max_drafts > 0
    batch = HostBatch(
        tokens=np.zeros((1, tokens)),
        positions=np.zeros((1, tokens)),
        row_slots=nowhere,
        cu_seqlens=np.array([0] + [tokens] * sequences),
        seq_lens=zeros,
        last_tokens=zeros,
        state_slots=zeros - 1,
        fresh=zeros,
        page_table=table,
        save_slots=nowhere[None] if drafts or (sizes.recurrent and sizes.checkpoints) else None,
        draft_slots=nowhere if drafts else None,
    )
    return *batch, *(nowhere, zeros, table) * len(sizes.spacings)


@lru_cache(maxsize=256)
def _spans(shapes: tuple[tuple[int, ...], ...]) -> list[slice]:
    # Each starts on a 16-byte boundary, because Triton compiles anew for other alignments.
    sizes = list(map(prod, shapes))
    starts = accumulate((size + -size % 4 for size in sizes), initial=0)
    return [slice(start, start + size) for start, size in zip(starts, sizes)]


def _spans_of(arrays: Arrays) -> list[slice]:
    return _spans(tuple([(0,) if array is None else array.shape for array in arrays]))


def _pack(arrays: Arrays) -> np.ndarray:
    """All arrays in one, so that a single copy takes them to a GPU."""
    spans = _spans_of(arrays)
    flat = np.zeros(spans[-1].stop, np.int32)
    for span, array in zip(spans, arrays):
        if array is not None:
            flat[span] = array.ravel()
    return flat


def _unpack(flat: Any, like: Arrays) -> list[Any]:
    return [
        None if array is None else flat[span] if array.ndim == 1 else flat[span].reshape(array.shape)
        for span, array in zip(_spans_of(like), like)
    ]
