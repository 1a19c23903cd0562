"""Checks that look inside a cache."""

from collections import Counter

import torch


def expect_balanced(cache, tokens):
    """The cache holds exactly the sequences in `tokens`, and every page, row and slot is in one place."""
    assert {sequence: cache.length(sequence) for sequence in cache.sequences} == {
        sequence: len(own) for sequence, own in tokens.items()
    }
    sizes, pool, sequences, checkpoints = cache._sizes, cache._pool, cache._sequences, cache._checkpoints
    for sequence, row in sequences.rows.items():
        pages, own = list(sequences.pages[row]), tokens[sequence]
        assert len(pages) == -(-len(own) // cache.page_size)
        assert pool.tokens[pages].ravel()[: len(own)].tolist() == own
    assert pool.holders == Counter(page for pages in sequences.pages.values() for page in pages)
    assert sorted([*pool.holders, *pool.idle, *pool.free]) == list(range(sizes.pages))
    assert sorted([*sequences.rows.values(), *sequences.free_rows]) == list(range(sizes.sequences))
    queued = [page for queue in checkpoints._queues.values() for page in queue]
    assert len(queued) == len(checkpoints)
    assert set(queued) <= pool.published.keys()
    slots = [*sequences.slots, *sequences.spare_slots[: sizes.sequences * bool(sizes.max_drafts)]]
    slots += [*map(checkpoints.slot, queued), *checkpoints.free]
    assert sorted(slots) == list(range(sizes.first_checkpoint + sizes.checkpoints))


def poison_what_is_free(cache):
    """Fills with NaN whatever no sequence or checkpoint may rely on."""
    sizes, tensors, sequences = cache._sizes, cache._tensors, cache._sequences
    rows, checkpoints = list(sequences.free_rows), list(cache._checkpoints.free)
    slots = [*sequences.slots[rows].tolist(), *sequences.spare_slots[rows].tolist(), *checkpoints]
    free = [(tensors.paged, list(cache._pool.free)), (tensors.slotted, slots), (tensors.logs, rows)]
    for window, rings in sizes.rings.items():
        needed = set()
        for row in sequences.rows.values():
            needed.update(rings.home(row, rings.visible(*[sequences.lengths.item(row)] * 2)))
        for number in range(sizes.checkpoints):
            if sizes.first_checkpoint + number not in checkpoints:
                needed.update(range(rings.page_count(number), rings.page_count(number + 1)))
        free.append(
            (tensors.windowed[window], sorted(set(range(rings.page_count(sizes.checkpoints))) - needed))
        )
    for group, entries in free:
        for tensor in group:
            tensor.numpy()[entries] = torch.nan
