"""Which form of MLA costs less, and how much of a call is worked on at once."""

from typing import Literal

import torch
from torch import Tensor

Form = Literal["absorbed", "expanded"]

# The most numbers that one temporary holds: a tile of absorbed queries, or the keys and values of some heads.
CPU_TILE = 2**22
GPU_TILE = 2**27
# Fewer tokens or heads than this in a tile would cost more in matmul speed than they save in memory.
FEWEST_TOKENS = 128
FEWEST_HEADS = 4


def choose_form(
    queries: int,
    keys: int,
    *,
    latent_dim: int,
    nope_dim: int,
    value_dim: int,
    window: int | None = None,
    selected: int | None = None,
) -> Form:
    """The form with fewer multiply-adds for one sequence, whose `keys` count its `queries` too.

    Absorbed queries visit only the keys that they have `selected`, and expanded ones mask the others.
    """
    if queries <= 1:
        return "absorbed"
    visible = max(keys - queries // 2, 1)
    pairs = queries * (visible if window is None else min(visible, window))
    # The rotary half costs the same in both.
    expanded = (keys * latent_dim + pairs) * (nope_dim + value_dim)
    pairs = pairs if selected is None else min(pairs, queries * selected)
    absorbed = (queries * (nope_dim + value_dim) + 2 * pairs) * latent_dim
    return "expanded" if expanded < absorbed else "absorbed"


def per_sequence(total: int, bounds: Tensor | None) -> int:
    """The mean length of the sequences that `bounds` packs into `total` tokens."""
    return total if bounds is None else total // max(len(bounds) - 1, 1)


def worth_masking(
    queries: int, cached: int, selected: int, *, latent_dim: int, nope_dim: int, value_dim: int, rope_dim: int
) -> int:
    """How many of the first queries cost less expanded over all keys than absorbed over `selected` ones."""
    reach = selected * (2 * latent_dim + rope_dim) // (nope_dim + value_dim + rope_dim)
    queries = min(reach - cached, queries)
    sizes = {"latent_dim": latent_dim, "nope_dim": nope_dim, "value_dim": value_dim}
    return queries if choose_form(queries, cached + queries, selected=selected, **sizes) == "expanded" else 0


def tile_size(like: Tensor) -> int:
    return CPU_TILE if like.is_cpu else GPU_TILE


def may_cut(*inputs: Tensor | None) -> bool:
    """Whether to work in tiles: not while compiling (a graph for each length), nor if autograd keeps them."""
    # Inside a transform, a tensor does not show whether it wants a gradient.
    if torch.compiler.is_compiling() or torch._C._are_functorch_transforms_active():
        return False
    return not (torch.is_grad_enabled() and any(x is not None and x.requires_grad for x in inputs))
