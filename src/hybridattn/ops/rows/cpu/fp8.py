"""Reading and writing FP8 cache rows in CPU kernels. `rows/fp8.py` describes the format."""

from hybridattn.backends.cpu.formats import E4M3_AT_ONCE, e4m3_as_pairs, store_e4m3, widen_e4m3
from hybridattn.backends.cpu.language import Floats, inline, step
from hybridattn.backends.cpu.target import LANES
from hybridattn.backends.cpu.tensors import BFLOAT16, Row, get_int32, put_int32
from hybridattn.backends.cpu.vectors import (
    PAIR,
    at_least,
    ceil_div,
    floats_at,
    lane_max,
    load,
    magnitude,
    prefetch,
    scale_row,
    splat,
    store,
)
from hybridattn.ops.rows.fp8 import SCALE_GROUP

_LARGEST_E4M3_BITS = 0x43E00000  # 448 as a float32
_FRACTION_BITS = 0x7FFFFF


@inline
def rope_of(address: int, latent_dim: int) -> Row:
    return Row(address + latent_dim + 4 * ceil_div(latent_dim, SCALE_GROUP), BFLOAT16, 2)


@step
def dequantise(out: Floats, address: int, latent_dim: int) -> None:
    for first in range(0, latent_dim, SCALE_GROUP):
        scale = floats_at(address + latent_dim)[first // SCALE_GROUP]
        end, overflows = min(first + SCALE_GROUP, latent_dim), abs(scale) >= 2.0**120
        for c in range(first, end, E4M3_AT_ONCE):
            widen_e4m3(out + c, address + c, 256.0 if overflows else 256 * scale)
        if overflows:
            scale_row(out + first, out + first, scale, end - first)


@inline
def fits_bfloat16(address: int, latent_dim: int) -> bool:
    """Whether every scale of a row is a power of two, so that its numbers are exact in bfloat16."""
    fractions = 0
    for scale in range(ceil_div(latent_dim, SCALE_GROUP)):
        fractions |= get_int32(address + latent_dim + 4 * scale) & _FRACTION_BITS
    return fractions == 0


@step
def widen_exactly(pairs: Floats, address: int, latent_dim: int) -> bool:
    """Converts a row straight to bfloat16, and returns whether that was possible without rounding."""
    if latent_dim % PAIR or not fits_bfloat16(address, latent_dim):
        return False
    for first in range(0, latent_dim, SCALE_GROUP):
        scale = floats_at(address + latent_dim)[first // SCALE_GROUP]
        if not 2.0**-110 < abs(scale) < 2.0**120:
            return False
        for c in range(first, min(first + SCALE_GROUP, latent_dim), PAIR):
            store(pairs + (c >> 1), e4m3_as_pairs(address + c, 256 * scale))
    return True


@step
def quantise(address: int, latent: Floats, latent_dim: int, upcoming: tuple[int, int]) -> None:
    """Writes a row's FP8 latent and scales. Prefetches the `upcoming` cache row and 16-bit input row."""
    scales = address + latent_dim
    for first in range(0, latent_dim, SCALE_GROUP):
        largest = other = splat(0.0)
        for c in range(first, min(first + SCALE_GROUP, latent_dim), LANES):
            largest, other = other, at_least(largest, magnitude(load(latent + c)))
        scale = scales + 4 * (first // SCALE_GROUP)
        floats_at(scale)[0] = lane_max(at_least(largest, other))
        # The difference of two floats' bits, rounded up to a whole exponent, is ceil(log2(their ratio)).
        exponent = max(ceil_div(get_int32(scale) - _LARGEST_E4M3_BITS, 1 << 23), -126)
        put_int32(scale, (127 + exponent) << 23)
    for first in range(0, latent_dim, SCALE_GROUP):
        inverse = 1 / floats_at(scales)[first // SCALE_GROUP]
        for c in range(first, min(first + SCALE_GROUP, latent_dim), E4M3_AT_ONCE):
            prefetch(upcoming[0] + c)
            prefetch(upcoming[1] + 2 * c)
            store_e4m3(address + c, latent + c, inverse)
