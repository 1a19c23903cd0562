"""The FP8 cache row: R e4m3 values, a float32 scale for each 128 of them, then P bfloat16 values."""

from weakref import WeakSet

import torch
from torch import Tensor

SCALE_GROUP = 128
LATENT_MULTIPLE = 16
LARGEST_E4M3 = 448.0

# FP8 caches whose rows required gradients. Autograd cannot follow uint8, so attention checks this set.
LOST_GRADIENTS: WeakSet[torch.UntypedStorage] = WeakSet()


def fp8_row_bytes(latent_dim: int, rope_dim: int) -> int:
    """The last dimension of a uint8 cache that holds `latent_dim + rope_dim` numbers a token."""
    if latent_dim < 1 or latent_dim % LATENT_MULTIPLE or rope_dim < 0 or rope_dim % 2:
        raise ValueError(
            f"an FP8 row needs a latent_dim that is a multiple of {LATENT_MULTIPLE} and an even rope_dim, "
            f"not {latent_dim} and {rope_dim}"
        )
    return latent_dim + 4 * scale_count(latent_dim) + 2 * rope_dim


def scale_count(latent_dim: int) -> int:
    return -(-latent_dim // SCALE_GROUP)


def expect_aligned(name: str, cache: Tensor) -> None:
    page_stride, row_stride, byte_stride = cache.stride()
    start = 0 if torch.compiler.is_compiling() else cache.storage_offset()  # The compiler cannot trace it.
    if byte_stride != 1 or row_stride % 4 or page_stride % 4 or start % 4:
        raise ValueError(f"{name} holds FP8 rows, which must be contiguous and start at multiples of 4 bytes")


def latent_dim_of(name: str, row_bytes: int, width: int) -> int:
    for scales in range(1, scale_count(width) + 1):
        latent_dim = 2 * width + 4 * scales - row_bytes
        if latent_dim <= width and latent_dim % LATENT_MULTIPLE == 0 and scale_count(latent_dim) == scales:
            return latent_dim
    raise ValueError(f"{name} has dtype uint8, but {row_bytes} bytes are no FP8 row of {width} numbers")


def decode_rows(rows: Tensor, latent_dim: int) -> Tensor:
    """uint8 [..., row bytes] -> float32 [..., R + P], in plain PyTorch."""
    rope_start = latent_dim + 4 * scale_count(latent_dim)
    scales = rows[..., latent_dim:rope_start].view(torch.float32).repeat_interleave(SCALE_GROUP, -1)
    latent = rows[..., :latent_dim].view(torch.float8_e4m3fn).float() * scales[..., :latent_dim]
    return torch.cat([latent, rows[..., rope_start:].view(torch.bfloat16).float()], -1)
