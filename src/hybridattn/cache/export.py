"""Copies a sequence out of a cache's tensors, and into those of another."""

from collections.abc import Iterator

import numpy as np
import torch
from torch import Tensor

from hybridattn.cache.errors import SavedSequenceError
from hybridattn.cache.parts import PagedRows, Slot
from hybridattn.cache.saved import SavedSequence
from hybridattn.cache.sequences import Sequences, read_tokens
from hybridattn.cache.tensors import Tensors
from hybridattn.cache.windows import Copies
from hybridattn.cache.wishes import ANCHOR, Wish


def _kept_parts(tensors: Tensors) -> Iterator[tuple[str, PagedRows | Slot, Tensor]]:
    for layer, ((_, parts), own) in enumerate(zip(tensors.sizes.layers, tensors.layers.tensors)):
        for name, part in parts.items():
            if isinstance(part, PagedRows | Slot):
                yield f"{layer}.{name}", part, own[name]


def _needed_rows(part: PagedRows, length: int) -> range:
    """The rows that the token after the first `length` can see."""
    first = 0 if part.window is None else max(length + 1 - part.window, 0)
    return range(first // part.every, length // part.every)


def _place(
    sequences: Sequences, tensors: Tensors, row: int, part: PagedRows | Slot, length: int
) -> int | tuple[Tensor, Tensor]:
    """The index of a sequence's own data in a part's tensor."""
    if isinstance(part, Slot):
        return sequences.slots.item(row)
    pages = list(sequences.pages[row])
    if part.window is not None:
        pages = tensors.sizes.rings[part.window].home(row, range(len(pages)))
    needed, rows_in_page = _needed_rows(part, length), sequences.page_size // part.every
    numbers = torch.arange(needed.start, needed.stop, device=tensors.device)
    table = torch.tensor(pages, dtype=torch.long, device=tensors.device)
    return table[numbers // rows_in_page], numbers % rows_in_page


def copy_out(sequences: Sequences, tensors: Tensors, row: int) -> SavedSequence:
    length = sequences.lengths.item(row)
    if not length:
        raise ValueError("the sequence holds no token, so there is nothing to export")
    tokens = sequences.pool.tokens[list(sequences.pages[row])].ravel()[:length]
    copies = {
        name: tensor[_place(sequences, tensors, row, part, length)].to("cpu", copy=True)
        for name, part, tensor in _kept_parts(tensors)
    }
    return SavedSequence(tokens.tolist(), copies)


def check_fit(tensors: Tensors, saved: SavedSequence) -> None:
    if not saved.tokens:
        raise SavedSequenceError("the saved sequence holds no token")
    wanted = {}
    for name, part, tensor in _kept_parts(tensors):
        rows = [] if isinstance(part, Slot) else [len(_needed_rows(part, len(saved.tokens)))]
        wanted[name] = f"{tensor.dtype} {[*rows, *tensor.shape[1 + len(rows) :]]}"
    found = {name: f"{tensor.dtype} {list(tensor.shape)}" for name, tensor in saved.tensors.items()}
    for name in wanted | found:
        if wanted.get(name) != found.get(name):
            raise SavedSequenceError(
                f"the saved sequence is from another kind of cache: as {name}, it has "
                f"{found.get(name, 'nothing')}, but this cache keeps {wanted.get(name, 'nothing')}"
            )


def copy_in(sequences: Sequences, tensors: Tensors, row: int, saved: SavedSequence) -> None:
    """Fills the empty sequence in `row`, and offers its full pages for reuse."""
    tokens, page_size = read_tokens([saved.tokens])[0], sequences.page_size
    length = len(tokens)
    sequences.plan_room(np.array([row]), np.array([length]))
    sequences.grow(row, sequences.page_count(length))
    padded = np.pad(tokens, (0, -length % page_size))
    sequences.pool.tokens[list(sequences.pages[row])] = padded.reshape(-1, page_size)
    for name, part, tensor in _kept_parts(tensors):
        tensor[_place(sequences, tensors, row, part, length)] = saved.tensors[name].to(tensors.device)
    sequences.lengths[row] = length
    sequences.publish(row, 0, length)
    if length % page_size == 0 and sequences.checkpoints.capacity:
        _take_checkpoint(sequences, tensors, row, length)


def _take_checkpoint(sequences: Sequences, tensors: Tensors, row: int, length: int) -> None:
    slot = sequences.checkpoints.reserve(ANCHOR)
    if slot is None:
        return
    tensors.copy(tensors.slotted, Copies([sequences.slots.item(row)], [slot]))
    for window, rings in tensors.sizes.rings.items():
        pages, places = rings.checkpoint(slot - tensors.sizes.first_checkpoint, length)
        tensors.copy(tensors.windowed[window], Copies(rings.home(row, pages), places))
    sequences.checkpoints.add(sequences.pages[row][-1], slot, row, Wish(ANCHOR, shared=True))
