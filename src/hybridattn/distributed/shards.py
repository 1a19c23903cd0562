"""Which tokens and sequences each rank holds."""

from bisect import bisect_right
from dataclasses import dataclass
from itertools import accumulate, pairwise

import torch
import torch.distributed as dist
from torch import Tensor

from hybridattn.distributed.exchange import Call, Group, rank_in
from hybridattn.ops.common import checks


def shard(tokens: Tensor, *, group: Group = None) -> Tensor:
    """This rank's share of `tokens` [B,T,...], as a view. Shares differ by at most one token."""
    rank = rank_in(group)
    return tokens.tensor_split(dist.get_world_size(group), 1)[rank]


@dataclass(frozen=True)
class Shard:
    """One rank's part of a batch. Sequences that are not packed all cross the same ranks together."""

    held: slice  # The sequences that end on this rank, and the one that goes on to the next.
    cu_seqlens: Tensor | None  # Of the held sequences' tokens on this rank.
    ending: list[int]  # For every rank, how many sequences end there.
    origin: int  # The rank on which the first held sequence begins.
    earlier_tokens: int  # Of that sequence, on earlier ranks.
    start: int  # Tokens on earlier ranks.
    width: int  # Sequences that cross a boundary together.
    tail: slice | None  # This rank's tokens of the sequence that goes on, if one does.
    relays: bool  # Whether that sequence also began on an earlier rank.

    @classmethod
    def of(cls, call: Call, tokens: Tensor, cu_seqlens: Tensor | None) -> "Shard":
        batch, rank = len(tokens), call.rank
        starts = [0, *accumulate(call.token_counts)]
        start, end, total = starts[rank], starts[rank + 1], starts[-1]
        checks.count_sequences(batch, cu_seqlens, tokens.device)
        lengths = [total] if cu_seqlens is None else checks.range_lengths("cu_seqlens", cu_seqlens, total)
        bounds = [0, *accumulate(lengths)]
        # A sequence ends on the first rank that reaches its end, which settles empty ones too.
        ended = [0, *(bisect_right(bounds, reach) - 1 for reach in starts[1:])]
        first, last = ended[rank], ended[rank + 1]
        goes_on = last < len(lengths)
        stop = last + goes_on
        local = [min(max(bound, start), end) - start for bound in bounds[first : stop + 1]]
        begins = min(bounds[first], start)
        return cls(
            held=slice(0, batch) if cu_seqlens is None else slice(first, stop),
            cu_seqlens=None if cu_seqlens is None else torch.tensor(local, device=tokens.device),
            ending=[batch * (after - before) for before, after in pairwise(ended)],
            origin=rank if begins == start else bisect_right(starts, begins) - 1,
            earlier_tokens=start - begins,
            start=start,
            width=batch,
            tail=slice(local[-2], local[-1]) if goes_on else None,
            relays=goes_on and bounds[last] < start,
        )
