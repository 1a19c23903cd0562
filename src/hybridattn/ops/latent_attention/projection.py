"""The up-projection from a latent to each head's key and value, in the ways that a caller can give it."""

from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

from hybridattn.ops.common import checks
from hybridattn.ops.linear.api import linear, linear_per_head

Expand = Callable[[Tensor], Tensor]


class UpProjection(NamedTuple):
    """The up-projection's matrices. They are far larger than a short prompt, so no method copies them."""

    key_up: Tensor | None  # [H,Kn,R]. None leaves only the expanded form.
    value_up: Tensor | None  # [H,V,R]
    joined: Tensor | None  # [H,Kn+V,R], where the two are its halves
    expand: Expand | None

    def sizes(self) -> dict[str, int]:
        assert self.key_up is not None and self.value_up is not None
        _, nope_dim, latent_dim = self.key_up.shape
        return {"latent_dim": latent_dim, "nope_dim": nope_dim, "value_dim": self.value_up.shape[1]}

    def keys_and_values(self, latent: Tensor, heads: slice, nope_dim: int) -> tuple[Tensor, Tensor]:
        """Latents [N,S,R] to keys [N,S,heads,Kn] and values [N,S,heads,V]. `expand` makes all heads."""
        count = heads.stop - heads.start
        if self.expand is not None:
            expanded = self.expand(latent)
            _check_expansion(expanded, latent, count, nope_dim)
            expanded = expanded.to(latent.dtype)
        elif self.joined is not None:
            expanded = linear(latent, self.joined[heads].flatten(0, 1))
        else:
            assert self.key_up is not None and self.value_up is not None
            return _per_head(latent, self.key_up[heads]), _per_head(latent, self.value_up[heads])
        width = expanded.shape[2] // count
        k, v = expanded.unflatten(2, (count, width)).split_with_sizes([nope_dim, width - nope_dim], 3)
        return k, v


def _per_head(latent: Tensor, matrices: Tensor) -> Tensor:
    if matrices.is_contiguous():
        return linear(latent, matrices.flatten(0, 1)).unflatten(2, matrices.shape[:2])
    return linear_per_head(latent[:, :, None].expand(-1, -1, len(matrices), -1), matrices)


def _check_expansion(expanded: Tensor, latent: Tensor, heads: int, nope_dim: int) -> None:
    shape = checks.leading("the result of expand", expanded, "N,S,H*(Kn+V)")
    if shape[:2] != latent.shape[:2] or shape[2] % heads or shape[2] <= heads * nope_dim:
        raise ValueError(
            f"expand must map latents {list(latent.shape)} to [N,S,{heads}*({nope_dim}+V)], not {list(shape)}"
        )


def read_projection(
    q_nope: Tensor,
    key_up: Tensor | None,
    value_up: Tensor | None,
    up_weight: Tensor | None,
    expand: Expand | None,
) -> UpProjection:
    """Checks the arguments of `latent_attention` that give the up-projection."""
    _, _, heads, nope_dim = q_nope.shape
    if expand is not None and not callable(expand):
        raise TypeError(f"expand must be callable, not a {type(expand).__name__}")
    if up_weight is not None:
        if key_up is not None or value_up is not None:
            raise ValueError("give either up_weight, or key_up and value_up")
        rows, latent_dim = checks.leading("up_weight", up_weight, "H*(Kn+V),R")
        width = rows // heads
        if rows % heads or width <= nope_dim:
            raise ValueError(f"up_weight must have {heads}*({nope_dim}+V) rows, not {rows}")
        _check_like_queries("up_weight", up_weight, q_nope)
        joined = up_weight.view(heads, width, latent_dim)
        key_up, value_up = joined.split_with_sizes((nope_dim, width - nope_dim), 1)
        return UpProjection(key_up, value_up, joined, expand)
    if key_up is None:
        if expand is None or value_up is not None:
            raise ValueError("the up-projection is missing: give up_weight, key_up and value_up, or expand")
        return UpProjection(None, None, None, expand)
    latent_dim = checks.leading("key_up", key_up, "H,Kn,R")[2]
    checks.expect("key_up", key_up, (heads, nope_dim, latent_dim), checks.FLOATS, q_nope.device)
    _check_like_queries("key_up", key_up, q_nope)
    if value_up is not None:
        value_dim = checks.leading("value_up", value_up, "H,V,R")[1]
        checks.expect("value_up", value_up, (heads, value_dim, latent_dim), (key_up.dtype,), q_nope.device)
    return UpProjection(key_up, value_up, None, expand)


def _check_like_queries(name: str, matrix: Tensor, q_nope: Tensor) -> None:
    if matrix.dtype is not q_nope.dtype or matrix.device != q_nope.device:
        dtypes = checks.FLOATS if torch.is_autocast_enabled(q_nope.device.type) else (q_nope.dtype,)
        checks.expect(name, matrix, matrix.shape, dtypes, q_nope.device)
