"""The Pallas TPU kernel: fetch each query's planned reads from HBM, and attend with online softmax.

A query's heads are the rows of both matmuls, since they share its selection. Two key buffers take turns, so
that the next step's reads, or the next query's first, are in flight while the current ones are used.
"""

from dataclasses import dataclass
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import tpu as pltpu
from jax.extend.core import Primitive
from jax.interpreters import mlir

from hybridattn.jax.plan import ReadPlan, split_address
from hybridattn.jax.tiling import LANES, TILE_ROWS, Tiling, round_up

Ref = Any
Interpret = bool | pltpu.InterpretParams


@dataclass(frozen=True)
class KeyReader:
    """Carries out the plan of one block of queries."""

    tiling: Tiling
    plan: ReadPlan  # in scalar memory, each with a middle axis of 1
    pool: Ref  # [pages,groups,packing,D_pad] in HBM
    buffers: Ref  # [2,tiles_per_step,groups of a tile,packing,D_pad]
    arrivals: Ref  # a DMA semaphore for each buffer

    def reads_in_step(self, query: jax.Array, step: jax.Array) -> jax.Array:
        per_step = self.tiling.reads_per_step
        return jnp.minimum(self.plan.counts[query, 0, 0] - step * per_step, per_step)

    def copy(self, address: jax.Array, buffer: jax.Array, tile: jax.Array, place: jax.Array) -> Any:
        groups = self.tiling.groups_per_read
        page, group, _ = split_address(address, self.pool.shape)
        source = self.pool.at[page, pl.ds(group, groups)]
        target = self.buffers.at[buffer, tile, pl.ds(place * groups, groups)]
        return pltpu.make_async_copy(source, target, self.arrivals.at[buffer])

    def start(self, query: jax.Array, step: jax.Array, buffer: jax.Array, reads: jax.Array) -> None:
        per_tile = self.tiling.reads_per_tile

        @pl.loop(jnp.int32(0), ceil_divide(reads, per_tile))
        def _(tile: jax.Array) -> None:
            first_read = step * self.tiling.reads_per_step + tile * per_tile

            @pl.loop(jnp.int32(0), jnp.minimum(reads - tile * per_tile, per_tile))
            def _(place: jax.Array) -> None:
                self.copy(self.plan.addresses[query, 0, first_read + place], buffer, tile, place).start()

    def wait(self, buffer: jax.Array, reads: jax.Array) -> None:
        # A wait takes only its size from the copy, and all reads have one size.
        zero = jnp.int32(0)
        pl.loop(zero, reads)(lambda _: self.copy(zero, buffer, zero, zero).wait())

    def visible_keys(self, query: jax.Array, first_read: jax.Array, reads: jax.Array) -> jax.Array:
        """int32 `[1,TILE_ROWS]`: 1 where a tile's row is a key that counts."""
        packing = self.pool.shape[2]
        rows = lax.broadcasted_iota(jnp.int32, (1, TILE_ROWS), 1)

        def mark(place: jax.Array, visible: jax.Array) -> jax.Array:
            *_, row_in_group = split_address(
                self.plan.addresses[query, 0, first_read + place], self.pool.shape
            )
            start = place * (self.tiling.groups_per_read * packing) + row_in_group
            end = start + self.plan.visible_rows[query, 0, first_read + place]
            return jnp.where((rows >= start) & (rows < end), jnp.int32(1), visible)

        return lax.fori_loop(jnp.int32(0), reads, mark, jnp.zeros_like(rows))

    def load_keys(self, buffer: jax.Array, tile: jax.Array, visible: jax.Array, width: int) -> jax.Array:
        """float32 `[TILE_ROWS,D_pad]`, zero outside the visible keys: a zero weight would not stop NaN."""
        keys = self.buffers[buffer, tile].reshape(TILE_ROWS, -1).astype(jnp.float32)
        # Whole 128 x 128 blocks of 32-bit values are what every TPU can transpose.
        row_widths = jnp.broadcast_to(visible * width, (LANES, TILE_ROWS)).T[:, :1]
        return jnp.where(lax.broadcasted_iota(jnp.int32, keys.shape, 1) < row_widths, keys, jnp.float32(0))


@dataclass(frozen=True)
class OnlineSoftmax:
    """One query's running softmax, in float32."""

    peak: Ref  # [H,1]
    total: Ref  # [H,1]
    weighted: Ref  # [H,R_pad]

    def reset(self) -> None:
        self.peak[...] = jnp.full(self.peak.shape, jnp.finfo(jnp.float32).min, jnp.float32)
        self.total[...] = jnp.zeros(self.total.shape, jnp.float32)
        self.weighted[...] = jnp.zeros(self.weighted.shape, jnp.float32)

    def add(self, scores: jax.Array, values: jax.Array) -> None:
        old_peak = self.peak[...]
        peak = jnp.maximum(old_peak, scores.max(axis=1, keepdims=True))
        weights, decay = jnp.exp(scores - peak), jnp.exp(old_peak - peak)
        self.peak[...] = peak
        self.total[...] = decay * self.total[...] + weights.sum(axis=1, keepdims=True)
        self.weighted[...] = decay * self.weighted[...] + matmul(weights.astype(values.dtype), values, axis=0)

    def result(self) -> jax.Array:
        # The peak's own weight is 1, so the floor only matters for a query with no key.
        return self.weighted[...] / jnp.maximum(self.total[...], 1.0)


def ceil_divide(count: jax.Array, size: int) -> jax.Array:
    return lax.div(count + (size - 1), jnp.int32(size))


def matmul(left: jax.Array, right: jax.Array, *, axis: int) -> jax.Array:
    """Contracts the columns of `left` with `axis` of `right`."""
    # By default a TPU would round float32 operands to bf16.
    precision = lax.Precision.HIGHEST if left.dtype == jnp.float32 else lax.Precision.DEFAULT
    dimensions = (((1,), (axis,)), ((), ()))
    return lax.dot_general(left, right, dimensions, precision=precision, preferred_element_type=jnp.float32)


def sparse_mla_kernel(
    scale: Ref, plan: ReadPlan, q: Ref, pool: Ref, out: Ref, *scratch: Ref, tiling: Tiling, width: int
) -> None:
    """One block of queries. Scalars are spelled int32: Mosaic refuses the int64 of JAX's 64-bit mode."""
    buffers, arrivals, *state = scratch
    reader = KeyReader(tiling, plan, pool, buffers, arrivals)
    softmax = OnlineSoftmax(*state)
    zero, last_query = jnp.int32(0), tiling.block_queries - 1

    def prefetch(query: jax.Array, step: jax.Array, buffer: jax.Array) -> None:
        in_block = jnp.minimum(query, last_query)
        reads = jnp.where(query <= last_query, reader.reads_in_step(in_block, step), zero)
        reader.start(in_block, step, buffer, reads)

    def attend_step(query: jax.Array, steps: jax.Array, step: jax.Array, buffer: jax.Array) -> jax.Array:
        is_last = step == steps - 1
        prefetch(jnp.where(is_last, query + 1, query), jnp.where(is_last, zero, step + 1), 1 - buffer)
        reads, per_tile = reader.reads_in_step(query, step), tiling.reads_per_tile
        reader.wait(buffer, reads)

        @pl.loop(zero, ceil_divide(reads, per_tile))
        def _(tile: jax.Array) -> None:
            first_read = step * tiling.reads_per_step + tile * per_tile
            visible = reader.visible_keys(query, first_read, jnp.minimum(reads - tile * per_tile, per_tile))
            keys = reader.load_keys(buffer, tile, visible, width).astype(q.dtype)
            scores = matmul(q[query], keys, axis=1) * scale[0, 0]
            scores = jnp.where(jnp.broadcast_to(visible, scores.shape) > 0, scores, jnp.float32(-jnp.inf))
            softmax.add(scores, keys[:, : out.shape[-1]])

        return 1 - buffer

    def attend_query(query: jax.Array, buffer: jax.Array) -> jax.Array:
        # A query with no key still takes one step, which starts the next query's reads.
        steps = jnp.maximum(ceil_divide(plan.counts[query, 0, 0], tiling.reads_per_step), 1)
        softmax.reset()
        buffer = lax.fori_loop(zero, steps, partial(attend_step, query, steps), buffer)
        out[query] = softmax.result()
        return buffer

    prefetch(zero, zero, zero)
    lax.fori_loop(zero, jnp.int32(tiling.block_queries), attend_query, zero)


def refuse_platform(*_: object) -> Any:
    raise RuntimeError(
        "hybridattn.jax compiles its kernel only for TPUs, and this call is not on one. "
        "Pass interpret=True to run it on the CPU, or install jax[tpu] and run on a TPU."
    )


# The platform is known only when a call is lowered. Asking for the default device while tracing would
# also refuse `jax.export` for a TPU from a machine that has none.
require_tpu = Primitive("require_tpu")
require_tpu.def_abstract_eval(lambda array: array)
require_tpu.def_impl(jax.jit(require_tpu.bind))
mlir.register_lowering(require_tpu, refuse_platform)
mlir.register_lowering(require_tpu, lambda _, array: [array], platform="tpu")


def pad_to(array: jax.Array, *shape: int) -> jax.Array:
    return jnp.pad(array, [(0, size - current) for size, current in zip(shape, array.shape)])


def run_kernel(
    q: jax.Array,
    pool: jax.Array,
    plan: ReadPlan,
    scale: jax.Array,
    *,
    tiling: Tiling,
    value_width: int,
    interpret: Interpret,
) -> jax.Array:
    """`q [T,H,D]` over `pool [pages,groups,packing,D_pad]` -> float32 `[T,H,value_width]`."""
    tokens, heads, width = q.shape
    packing, padded_width = pool.shape[2:]
    queries, block_heads = tiling.block_queries, tiling.block_heads
    padded = round_up(tokens, queries), round_up(heads, block_heads)
    out_width = round_up(value_width, LANES)

    # With a middle axis of 1, a block spans its last two axes whole, as Mosaic asks of small blocks.
    plan = ReadPlan(*(part.reshape(tokens, 1, -1) for part in plan))
    plan = ReadPlan(*(pad_to(part, padded[0], *part.shape[1:]) for part in plan))
    q = pad_to(q, *padded, padded_width)

    def plan_block(part: jax.Array) -> pl.BlockSpec:
        return pl.BlockSpec((queries, *part.shape[1:]), lambda i, _: (i, 0, 0), memory_space=pltpu.SMEM)

    def query_block(columns: int) -> pl.BlockSpec:
        return pl.BlockSpec((queries, block_heads, columns), lambda i, j: (i, j, 0))

    out = pl.pallas_call(
        partial(sparse_mla_kernel, tiling=tiling, width=width),
        out_shape=jax.ShapeDtypeStruct((*padded, out_width), jnp.float32),
        grid=(padded[0] // queries, padded[1] // block_heads),
        in_specs=[
            pl.BlockSpec(memory_space=pltpu.SMEM),
            jax.tree.map(plan_block, plan),
            query_block(padded_width),
            pl.BlockSpec(memory_space=pl.ANY),
        ],
        out_specs=query_block(out_width),
        scratch_shapes=[
            pltpu.VMEM((2, tiling.tiles_per_step, TILE_ROWS // packing, packing, padded_width), pool.dtype),
            pltpu.SemaphoreType.DMA((2,)),
            pltpu.VMEM((block_heads, 1), jnp.float32),
            pltpu.VMEM((block_heads, 1), jnp.float32),
            pltpu.VMEM((block_heads, out_width), jnp.float32),
        ],
        compiler_params=pltpu.CompilerParams(dimension_semantics=("parallel", "parallel")),
        interpret=interpret,
        name="sparse_mla_prefill",
    )(scale.reshape(1, 1), plan, q if interpret else require_tpu.bind(q), pool)
    return out[:tokens, :heads, :value_width]
