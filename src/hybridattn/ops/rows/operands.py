"""Checks the queries and keys that users pass, and turns them into records.

All that follows from dtypes, devices and widths is checked once, by a `planned` function of the tensors'
*kinds*. Only their lengths are compared on every call.
"""

import math
from collections.abc import Collection
from typing import Any, NamedTuple

import torch
from torch import Tensor

from hybridattn.ops.common import checks
from hybridattn.ops.common.dispatch import planned
from hybridattn.ops.rows.fp8 import LATENT_MULTIPLE, expect_aligned, fp8_row_bytes, latent_dim_of
from hybridattn.ops.rows.records import Keys, Queries

# One tensor, or its (latent, rope) halves.
Rows = Tensor | tuple[Tensor, Tensor]
# A tensor's dtype, device, number of axes, and its sizes behind the two axes that count tokens.
Kind = tuple[torch.dtype, torch.device, int, tuple[int, ...]]


class Cuts(NamedTuple):
    """What makes the halves of queries and keys match: the channel at which to cut each, or 0."""

    q: int
    k: int
    fp8: bool = False


def halves(name: str, rows: Rows) -> tuple[Tensor, Tensor | None]:
    if isinstance(rows, Tensor):
        return rows, None
    if isinstance(rows, tuple | list) and len(rows) == 2:
        main, rope = rows
        if isinstance(main, Tensor) and isinstance(rope, Tensor):
            return main, None if rope.ndim and rope.shape[-1] == 0 else rope
    raise TypeError(f"{name} must be a tensor or a pair of tensors, not {type(rows).__name__}")


def split_queries(q: Rows) -> tuple[Tensor, Tensor | None]:
    """Checks queries by themselves, and returns their halves."""
    q, q_rope = halves("q", q)
    _query_widths(_kind("q", q), _kind("q", q_rope))
    _expect_tokens("q's rope half", q_rope, q)
    return q, q_rope


def headed_operands(q: Rows, k: Rows, v: Tensor) -> tuple[Queries, Keys]:
    """For keys and values that have heads of their own."""
    (q, q_rope), (k, k_rope) = halves("q", q), halves("k", k)
    if k_rope is not None and k_rope.ndim == 4:
        k_rope = k_rope.squeeze(2)
    cuts = _plan_headed(_kind("q", q), _kind("q", q_rope), _kind("k", k), _kind("k", k_rope), _kind("v", v))
    _expect_tokens("v", v, k)
    if q_rope is not None and k_rope is None:
        # These keys hold a rotary part for each head, so they have no shared half to match q's.
        _expect_tokens("q's rope half", q_rope, q)
        q, q_rope = torch.cat([q, q_rope], -1), None
    _expect_tokens("k's rope half", k_rope, k)
    return _queries(q, q_rope, cuts), Keys(k, k_rope, v)


def latent_operands(q: Rows, kv: Rows, value_dim: int | None) -> tuple[Queries, Keys, int]:
    """For one row a token that all heads share. Also returns how many of its channels are the value."""
    paired = not (isinstance(q, Tensor) and isinstance(kv, Tensor))
    (q, q_rope), (kv, kv_rope) = halves("q", q), halves("kv", kv)
    kinds = _kind("q", q), _kind("q", q_rope), _kind("kv", kv), _kind("kv", kv_rope)
    cuts, value_dim = _plan_latent(*kinds, paired, value_dim)
    if cuts.fp8:
        expect_aligned("kv", kv)
    elif cuts.k:
        kv, kv_rope = _cut(kv, cuts.k)
    elif kv_rope is not None:
        _expect_tokens("kv's rope half", kv_rope, kv)
    return _queries(q, q_rope, cuts), Keys(kv.unsqueeze(2), kv_rope), value_dim


def rows_like(name: str, rows: Rows, like: Keys) -> Keys:
    """Further latent rows, cut where those in `like` are."""
    (main, rope), dtypes, device = halves(name, rows), (like.main.dtype,), like.main.device
    pages, page_size, _ = checks.leading(name, main, "N,S,D", dtypes)
    if like.rope is None and rope is not None:
        raise ValueError(f"{name} must be one tensor, as kv is")
    if like.rope is not None:
        if rope is None:
            checks.expect(
                name, main, (pages, page_size, like.main.shape[3] + like.rope.shape[2]), dtypes, device
            )
            main, rope = _cut(main, like.main.shape[3])
        checks.expect(f"{name}'s rope half", rope, (pages, page_size, like.rope.shape[2]), dtypes, device)
    checks.expect(name, main, (pages, page_size, like.main.shape[3]), dtypes, device)
    if main.dtype is torch.uint8:
        expect_aligned(name, main)
    return Keys(main.unsqueeze(2), rope)


def indexer_operands(
    q: Tensor, k: Tensor, weights: Tensor, *, takes_fp8: bool = False
) -> tuple[Queries, Keys, Tensor]:
    """Also returns the weights as kernels take them."""
    if _plan_indexer(_kind("q", q), _kind("k", k), takes_fp8):
        expect_aligned("k", k)
    return Queries(q), Keys(k.unsqueeze(2)), checks.side_input("weights", weights, q.shape[:3], q)


def _kind(name: str, tensor: Tensor | None) -> Any:
    if tensor is None:
        return None
    if not isinstance(tensor, Tensor):
        raise TypeError(f"{name} must be a tensor, not {type(tensor).__name__}")
    shape = tuple(tensor.shape)
    return tensor.dtype, tensor.device, len(shape), shape[2:]


def _expect_tokens(name: str, tensor: Tensor | None, like: Tensor) -> None:
    if tensor is not None:
        shape, wanted = tensor.shape, like.shape
        if shape[0] != wanted[0] or shape[1] != wanted[1]:
            raise ValueError(f"{name} must have shape {[*wanted[:2], *shape[2:]]}, not {list(shape)}")


def _queries(q: Tensor, q_rope: Tensor | None, cuts: Cuts) -> Queries:
    _expect_tokens("q's rope half", q_rope, q)
    return Queries(*_cut(q, cuts.q)) if cuts.q else Queries(q, q_rope)


def _cut(rows: Tensor, at: int) -> tuple[Tensor, ...]:
    return tuple(rows.split_with_sizes([at, rows.shape[-1] - at], -1))


def _widths(
    name: str,
    kind: Kind | None,
    axes: str,
    dtypes: Collection[torch.dtype],
    device: torch.device | None = None,
) -> tuple[int, ...]:
    """Checks a kind against the comma-separated `axes`, and returns the sizes behind the first two."""
    if kind is None:
        raise TypeError(f"{name} must be a tensor, not None")
    dtype, own_device, count, widths = kind
    if count != axes.count(",") + 1:
        raise ValueError(f"{name} must have shape [{axes}], but has {count} axes")
    if dtype not in dtypes:
        raise TypeError(f"{name} must have dtype {' or '.join(map(str, dtypes))}, not {dtype}")
    if device is not None and own_device != device:
        raise ValueError(f"{name} must be on {device} like the other inputs, not {own_device}")
    if 0 in widths:
        raise ValueError(f"{name} must have at least one head and channel, but ends in sizes {list(widths)}")
    checks.countable(name, math.prod(widths))
    return widths


def _query_widths(q: Kind, q_rope: Kind | None) -> tuple[int, int, int]:
    """The heads, and the widths of the two halves."""
    heads, width = _widths("q", q, "B,T,H,D", checks.FLOATS)
    if q_rope is None:
        return heads, width, 0
    rope_heads, rope_dim = _widths("q's rope half", q_rope, "B,T,H,P", (q[0],), q[1])
    if rope_heads != heads:
        raise ValueError(f"q's rope half has {rope_heads} heads, but its first half has {heads}")
    return heads, width, rope_dim


def _rope_width(name: str, rope: Kind | None, q: Kind) -> int:
    return 0 if rope is None else _widths(f"{name}'s rope half", rope, "N,S,P", (q[0],), q[1])[0]


def _match_halves(q_dim: int, q_rope_dim: int, name: str, k_dim: int, k_rope_dim: int) -> Cuts:
    if q_dim + q_rope_dim != k_dim + k_rope_dim:
        raise ValueError(f"{name} is {k_dim + k_rope_dim} wide, but q is {q_dim + q_rope_dim} wide")
    if q_rope_dim and k_rope_dim and q_dim != k_dim:
        raise ValueError(f"q is split after {q_dim} channels, but the keys after {k_dim}")
    return Cuts(k_dim if k_dim < q_dim else 0, q_dim if q_dim < k_dim else 0)


@planned
def _plan_headed(q: Kind, q_rope: Kind | None, k: Kind, k_rope: Kind | None, v: Kind) -> Cuts:
    heads, q_dim, q_rope_dim = _query_widths(q, q_rope)
    key_heads, k_dim = _widths("k", k, "N,S,G,K", (q[0],), q[1])
    value_heads, _ = _widths("v", v, "N,S,G,V", (q[0],), q[1])
    if heads % key_heads:
        raise ValueError(f"k has {key_heads} heads, which must divide the {heads} heads of q")
    if value_heads != key_heads:
        raise ValueError(f"v has {value_heads} heads, but k has {key_heads}")
    return _match_halves(q_dim, q_rope_dim, "k", k_dim, _rope_width("k", k_rope, q))


@planned
def _plan_latent(
    q: Kind, q_rope: Kind | None, kv: Kind, kv_rope: Kind | None, paired: bool, value_dim: int | None
) -> tuple[Cuts, int]:
    _, q_dim, q_rope_dim = _query_widths(q, q_rope)
    fp8 = kv[0] is torch.uint8 and kv_rope is None
    (k_dim,) = _widths("kv", kv, "N,S,D", (torch.uint8 if fp8 else q[0],), q[1])
    k_rope_dim = _rope_width("kv", kv_rope, q)
    if fp8:
        k_dim = latent_dim_of("kv", k_dim, q_dim + q_rope_dim)
        k_rope_dim = q_dim + q_rope_dim - k_dim
    cuts, latent_dim = _match_halves(q_dim, q_rope_dim, "kv", k_dim, k_rope_dim), min(q_dim, k_dim)
    if fp8 and cuts.k:
        raise ValueError(f"q is split after {q_dim} channels, but the keys after {k_dim}")
    if value_dim is None:
        if not (paired or fp8 or latent_dim in (512, 576)):
            raise ValueError(f"value_dim must be given: it cannot be inferred from rows {latent_dim} wide")
        value_dim = latent_dim if paired or fp8 else 512
    checks.positive("value_dim", value_dim)
    if value_dim > latent_dim:
        raise ValueError(f"value_dim is {value_dim}, but the latent of kv is only {latent_dim} wide")
    return Cuts(cuts.q, cuts.k, fp8), value_dim


@planned
def _plan_indexer(q: Kind, k: Kind, takes_fp8: bool) -> bool:
    """Returns whether the keys are FP8 rows."""
    _, width = _widths("q", q, "B,T,H,K", checks.FLOATS)
    (k_dim,) = _widths("k", k, "N,S,K", (q[0], torch.uint8) if takes_fp8 else (q[0],), q[1])
    if k[0] is not torch.uint8:
        _match_halves(width, 0, "k", k_dim, 0)
    elif width % LATENT_MULTIPLE or k_dim != fp8_row_bytes(width, 0):
        raise ValueError(f"k has dtype uint8, but {k_dim} bytes are no FP8 key of {width} numbers")
    return k[0] is torch.uint8
