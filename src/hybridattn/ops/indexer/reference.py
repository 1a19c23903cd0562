"""The indexer as its definition: every score in memory, in float64, and a stable sort."""

import torch
from torch import Tensor
from torch.nn.functional import pad

from hybridattn.ops.common.checks import sequence_spans
from hybridattn.ops.indexer.records import Indexing
from hybridattn.ops.rows.fp8 import decode_rows
from hybridattn.ops.rows.layout import sequence_places
from hybridattn.ops.rows.records import Queries
from hybridattn.ops.rows.visibility import visible_keys


def index_topk(call: Indexing) -> Tensor:
    if not call.head_groups:
        return _select(call)
    groups = zip(call.queries.main.chunk(call.head_groups, 2), call.weights.chunk(call.head_groups, 2))
    return torch.stack([_select(call._replace(queries=Queries(q), weights=w)) for q, w in groups], 2)


def _select(call: Indexing) -> Tensor:
    q, weights, topk, block_size = (
        call.queries.main.detach(),
        call.weights.detach(),
        call.topk,
        call.block_size,
    )
    out = q.new_full((*q.shape[:2], topk), -1, dtype=torch.int32)
    for n, span in enumerate(sequence_spans(q, call.layout.cu_seqlens)):
        keys = call.keys.main.detach()[sequence_places(call, n)][:, 0]
        keys = (decode_rows(keys, q.shape[3]) if keys.dtype is torch.uint8 else keys).double()
        visible = visible_keys(call.visibility, n, span, keys)
        for query, weight, seen, row in zip(q[span], weights[span], visible, out[span]):
            units = _by_unit(seen, block_size, False).any(1).nonzero()[:, 0]
            if len(units) > topk:
                products, local = query.double() @ keys.T, units[len(units) - call.local_units :]
                scores = weight.double() @ (products.relu() if call.relu else products)
                is_local = torch.isin(torch.arange(len(keys), device=q.device) // block_size, local)
                seen = seen & ~scores.isnan() & ~is_local
                units = _by_unit(seen, block_size, False).any(1).nonzero()[:, 0]
                best = _by_unit(scores.masked_fill(~seen, -torch.inf), block_size, -torch.inf).amax(1)
                units = units[best[units].argsort(descending=True, stable=True)[: topk - len(local)]]
                units = torch.cat([units.sort().values, local])
            row[: len(units)] = units
    return out


def _by_unit(tokens: Tensor, block_size: int, filler: float) -> Tensor:
    return pad(tokens, (0, -len(tokens) % block_size), value=filler).view(-1, block_size)
