"""Checks of shapes, dtypes and static options. Index values are traced, so `plan` masks those instead."""

from numbers import Integral
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.experimental.pallas import tpu as pltpu

from hybridattn.jax.prefill import Options, page_size_of
from hybridattn.jax.tiling import LANES, MAX_READS, round_up, rows_per_read

INT32_MAX = 2**31 - 1
STATIC_HINT = "under jax.jit, name it in static_argnames"

# In a shape, a number is the size that an axis must have, and a name stands for any size.
Axis = int | str


def as_array(name: str, value: Any, axes: tuple[Axis, ...] | None) -> jax.Array | np.ndarray:
    array = value if isinstance(value, jax.Array) else np.asarray(value)
    if array.dtype == object:
        raise TypeError(f"{name} must be an array, not {type(value).__name__}")
    if axes is not None and (
        array.ndim != len(axes)
        or any(isinstance(axis, int) and axis != size for axis, size in zip(axes, array.shape))
    ):
        raise ValueError(f"{name} must have shape [{', '.join(map(str, axes))}], not {list(array.shape)}")
    return array


def floats(name: str, value: Any, axes: tuple[Axis, ...]) -> jax.Array:
    array = as_array(name, value, axes)
    if jax.dtypes.canonicalize_dtype(array.dtype) not in (jnp.float32, jnp.bfloat16):
        raise TypeError(f"{name} must be float32 or bfloat16, not {array.dtype}")
    return jnp.asarray(array)


def integers(name: str, value: Any, axes: tuple[Axis, ...] | None) -> jax.Array:
    """As int32. Wider values saturate, so that one out of range does not wrap into range."""
    array = as_array(name, value, axes)
    if not jnp.issubdtype(array.dtype, jnp.integer):
        raise TypeError(f"{name} must hold integers, not {array.dtype}")
    limits = jnp.iinfo(array.dtype)
    if limits.max > INT32_MAX:
        array = array.clip(max(limits.min, -1), INT32_MAX)
    return jnp.asarray(array.astype(np.int32))


def positive(name: str, value: Any) -> int:
    if isinstance(value, bool) or not isinstance(value, Integral):
        raise TypeError(f"{name} must be a Python int ({STATIC_HINT}), not {type(value).__name__}")
    if not 0 < int(value) <= INT32_MAX:
        raise ValueError(f"{name} must be between 1 and {INT32_MAX}, not {value}")
    return int(value)


def scale(value: Any) -> jax.Array:
    array = as_array("sm_scale", value, ())
    if not jnp.isdtype(array.dtype, ("integral", "real floating")):
        raise TypeError(f"sm_scale must be a real number, not {array.dtype}")
    return jnp.asarray(array.astype(np.float32))


def row_width(name: str, cache: jax.Array, width: int) -> None:
    allowed = sorted({width, round_up(width, LANES)})
    if cache.shape[-1] not in allowed:
        widths = " or ".join(map(str, allowed))
        raise ValueError(f"{name} must have rows of width {widths} to match q, not {cache.shape[-1]}")


def paged_cache(name: str, value: Any, *, width: int, page_size: int | None, read_block: int) -> jax.Array:
    cache = floats(name, value, ("pages", "page_size // packing", "packing", "D_pad"))
    row_width(name, cache, width)
    if cache.shape[2] not in (1, 2):
        raise ValueError(f"{name} must have a packing (axis 2) of 1 or 2, not {cache.shape[2]}")
    rows = page_size_of(cache)
    if positive("page_size", rows if page_size is None else page_size) != rows:
        raise ValueError(f"page_size is {page_size}, but the pages of {name} hold {rows} rows")
    if rows % read_block:
        raise ValueError(f"read_block ({read_block}) must divide page_size ({rows})")
    return cache


def selection(name: str, value: Any, tokens: tuple[int, ...], read_block: int) -> jax.Array:
    units = integers(name, value, (*tokens, "U"))
    reads = units.shape[-1] * (read_block // rows_per_read(read_block))
    if reads > MAX_READS:
        raise ValueError(
            f"{name} with read_block={read_block} asks for {reads} reads a query, "
            f"but a TPU core's scalar memory has room for {MAX_READS}"
        )
    return units


def ragged_tables(
    seq_lens: Any, cu_kv_lens: Any, page_indices: Any
) -> tuple[jax.Array, jax.Array, jax.Array]:
    lengths = integers("seq_lens", seq_lens, ("N",))
    return (
        lengths,
        integers("cu_kv_lens", cu_kv_lens, (len(lengths) + 1,)),
        integers("page_indices", page_indices, ("pages",)),
    )


def options(kv_lora_rank: Any, read_block: Any, block_units: Any, interpret: Any) -> Options:
    if not isinstance(interpret, bool | pltpu.InterpretParams):
        raise TypeError(
            f"interpret must be a bool or InterpretParams ({STATIC_HINT}), not {type(interpret).__name__}"
        )
    return Options(
        value_width=positive("kv_lora_rank", kv_lora_rank),
        read_block=positive("read_block", read_block),
        block_units=None if block_units is None else positive("block_units", block_units),
        interpret=interpret,
    )
