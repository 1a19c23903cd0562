"""Taking tokens back."""

from collections.abc import Mapping
from functools import partial

import numpy as np

from hybridattn.cache.journal import Task
from hybridattn.cache.parts import check_count
from hybridattn.cache.sequences import Sequences
from hybridattn.cache.sizes import Sizes
from hybridattn.cache.tensors import Tensors
from hybridattn.cache.windows import Copies


def count_drafts(
    sizes: Sizes, ids: list[int], counts: list[int], drafts: Mapping[int, int]
) -> np.ndarray | None:
    """Checks a step's `drafts`. Returns those of each of its sequences, if any must be recorded."""
    places = {sequence: n for n, sequence in enumerate(ids)}
    draft_counts = np.zeros(len(ids), np.int64)
    for sequence, count in drafts.items():
        if sequence not in places:
            raise ValueError(f"drafts names sequence {sequence}, which is not in tokens")
        new = counts[places[sequence]]
        if check_count(f"drafts[{sequence}]", count) > new:
            raise ValueError(f"drafts[{sequence}] is {count}, but the sequence has {new} new tokens")
        if sizes.forgets:  # Pages alone can be cut anywhere, with nothing recorded.
            if count > sizes.max_drafts:
                raise ValueError(
                    f"drafts[{sequence}] is {count}, but the cache's max_drafts is {sizes.max_drafts}"
                )
            draft_counts[places[sequence]] = count
    return draft_counts if draft_counts.any() else None


def rollback_tasks(sequences: Sequences, tensors: Tensors, rejected: Mapping[int, int]) -> list[Task]:
    """Checks `rejected`, and changes nothing yet."""
    sizes = tensors.sizes
    rows = np.array(sequences.find(rejected), np.int64)
    limits = (sequences.drafts if sizes.forgets else sequences.lengths)[rows]
    for (sequence, count), limit in zip(rejected.items(), limits.tolist()):
        if check_count(f"rejected[{sequence}]", count) > limit:
            kind = "drafts" if sizes.forgets else "tokens"
            raise ValueError(f"cannot take back {count} tokens of sequence {sequence}: it has {limit} {kind}")
    counts = np.array(list(rejected.values()), np.int64)
    lengths, kept = sequences.lengths[rows] - counts, limits - counts
    slots, spares = sequences.slots[rows], sequences.spare_slots[rows]
    rewound = (counts > 0) & sizes.recurrent
    swapped, replayed = rewound & (kept == 0), rewound & (kept > 0)

    def cut() -> None:
        sequences.drafts[rows] = 0
        sequences.slots[rows] = np.where(swapped, spares, slots)
        sequences.spare_slots[rows] = np.where(swapped, slots, spares)
        for row, length in zip(rows.tolist(), lengths.tolist()):
            sequences.truncate(row, length)

    if not replayed.any():
        return [cut]
    copies = Copies(spares[replayed].tolist(), slots[replayed].tolist())
    fresh = (lengths == kept)[replayed]
    return [cut, partial(tensors.replay_drafts, rows[replayed], kept[replayed], copies, fresh)]
