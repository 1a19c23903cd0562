"""What attention's forward and backward kernels share: operands, tiles of queries, and scores.

A *score* is a query's product with a key, and a *logit* is the score times the scale. Kernels subtract the
largest score first and scale afterwards, because scaling rounds away the differences between large scores.
"""

from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl

from hybridattn.backends.triton.batches import find_tile
from hybridattn.backends.triton.views import constant
from hybridattn.ops.attention.records import Attention, over_recent
from hybridattn.ops.attention.triton.tiling import Shape, Tiling
from hybridattn.ops.rows.fp8 import SCALE_GROUP
from hybridattn.ops.rows.triton.fp8 import fraction_bits
from hybridattn.ops.rows.triton.source import Sequence, Source, source_of
from hybridattn.ops.rows.triton.tiles import (
    Channels,
    Place,
    Rows,
    Slab,
    add_row_products,
    cells_of,
    channels_of,
    fp8_halves,
    load_remainders,
    load_scales,
    load_tile,
    multiply,
    rows_of,
)
from hybridattn.ops.rows.triton.visibility import QueryTile, Sight, open_queries, sight_of

_SCALE_GROUP = tl.constexpr(SCALE_GROUP)
# Of a loop over a second source. A tiling's own stages allow for the first source's chain of loads.
RECENT_STAGES = tl.constexpr(2)
_SMALLEST_SCALE = torch.finfo(torch.float32).tiny


class Inputs(NamedTuple):
    """A call's rows, cut into halves that fill tiles."""

    q: Channels
    q_rope: Channels | None
    k: Channels
    k_rope: Channels | None
    v: Channels
    grad_out: Channels | None = None


class Operands(NamedTuple):
    """`Inputs` as a kernel takes them, and the call's scale as `sign * scale`."""

    q: Any
    q_rope: Any
    k: Any
    k_rope: Any
    v: Any
    grad_out: Any
    scale: Any  # positive, so that the largest score has the largest logit
    sign: Any  # the constant 1, 0 or -1
    has_rope: Any  # a constant


class Halves(NamedTuple):
    """The first slab of a tile's main and rope channels, and where its rows lie."""

    main: Any
    rope: Any  # repeats `main` where there is no rope half
    place: Place


def prepare(call: Attention) -> tuple[Inputs, Shape]:
    queries, keys, value_dim = call.queries, call.keys, call.value_dim
    q, q_rope = channels_of(queries.main), None if queries.rope is None else channels_of(queries.rope)
    if keys.main.dtype is torch.uint8:
        k, k_rope = fp8_halves(keys.main, q.width)
    else:
        k, k_rope = channels_of(keys.main), None if keys.rope is None else channels_of(keys.rope)
        # 576 channels fill two tiles, of 512 and 64, but would waste most of one of 1024.
        main = 1 << q.width.bit_length() - 1
        worth_cutting = main >= 16 and 0 < q.width - main <= 64
        if q_rope is None and worth_cutting and (keys.values is not None or value_dim <= main):
            (q, q_rope), (k, k_rope) = q.cut(main), k.cut(main)
    shape = Shape(
        heads=int(queries.main.shape[2]),
        key_heads=int(keys.main.shape[2]),
        key_dim=q.width,
        rope_dim=0 if q_rope is None else q_rope.width,
        value_dim=value_dim,
        itemsize=queries.main.dtype.itemsize,
        own_values=keys.values is not None,
        fp8=k.scales is not None,
        paged=call.layout.page_table is not None,
        selects=call.selection.indices is not None,
        windowed=call.visibility.window > 0 or call.recent is not None,
    )
    v = k._replace(width=value_dim) if keys.values is None else channels_of(keys.values)
    return Inputs(q, q_rope, k, k_rope, v), shape


def split_scale(scale: float) -> tuple[float, int]:
    """A positive number and a sign, whose product is `scale` in float32."""
    sign = 1 if scale >= _SMALLEST_SCALE else -1 if scale <= -_SMALLEST_SCALE else 0
    return scale * float(sign) if sign else 1.0, sign


def operands_of(inputs: Inputs, scale: float, tiling: Tiling) -> Operands:
    scale, sign = split_scale(scale)
    return Operands(
        rows_of(inputs.q, tiling.key_tile),
        rows_of(inputs.q_rope, tiling.rope_tile),
        rows_of(inputs.k, tiling.key_tile),
        rows_of(inputs.k_rope, tiling.rope_tile),
        rows_of(inputs.v, tiling.value_tile),
        rows_of(inputs.grad_out, tiling.value_tile),
        scale,
        constant(sign),
        constant(inputs.q_rope is not None),
    )


def recent_arguments(call: Attention, inputs: Inputs, tiling: Tiling) -> dict[str, Any]:
    """A kernel's `x`, `source` and `sight` once more, for the second source of rows."""
    if call.recent is None:
        return {"recent_x": None, "recent_source": None, "recent_sight": None}
    alone = over_recent(call, call.recent)
    return {
        "recent_x": operands_of(prepare(alone)[0]._replace(grad_out=inputs.grad_out), call.scale, tiling),
        "recent_source": source_of(alone.queries.main, alone.keys.main, alone.layout),
        "recent_sight": sight_of(alone.visibility, alone.selection),
    }


@triton.jit
def find_query_tile(source: Source, tiles: tl.tensor, tiling: Tiling, first_task: tl.tensor = 0) -> tl.tuple:
    """This program's sequence, first token, block of heads and slab of channels.

    Programs that read the same keys run side by side, and the last queries, which see the most, run first.
    """
    program = tl.program_id(0) // tiling.slabs
    task, block = program // tiling.group_blocks + first_task, program % tiling.group_blocks
    number, token, head_block = query_tile_of(source, tiles, task, block, tiling)
    return number, token, head_block, tl.program_id(0) % tiling.slabs


@triton.jit
def query_tile_of(
    source: Source, tiles: tl.tensor, task: tl.tensor, block: tl.tensor, tiling: Tiling
) -> tl.tuple:
    """A `task` is a tile of tokens for one key head, and `block` is counted within that head's group."""
    if tiling.key_heads > 1:
        task, key_head = tile_and_key_head(task, tiles, tiling)
        block += key_head * tiling.group_blocks
    number, token = find_tile(source.queries, tiles - 1 - task, tiling.tokens)
    return number, token.to(tl.int32), block


@triton.jit
def tile_and_key_head(number: tl.tensor, tiles: tl.tensor, tiling: Tiling) -> tl.tuple:
    return number % tiles, (number // tiles).to(tl.int32)


@triton.jit
def key_head_of(head_block: tl.tensor, tiling: Tiling) -> tl.tensor:
    return head_block // tiling.group_blocks if tiling.key_heads > 1 else head_block * 0


@triton.jit
def queries_at(
    sight: Sight,
    sequence: Sequence,
    first_token: tl.tensor,
    head_block: tl.tensor,
    row: tl.tensor,
    tiling: Tiling,
) -> QueryTile:
    """Some rows of a tile of queries. They run through a block of one group's heads, token after token."""
    key_head = key_head_of(head_block, tiling)
    in_group = (head_block - key_head * tiling.group_blocks) * tiling.tile_heads + row % tiling.tile_heads
    live = row < tiling.tokens * tiling.tile_heads
    if tiling.group % tiling.tile_heads != 0:
        live = live & (in_group < tiling.group)
    token = first_token + row // tiling.tile_heads
    return open_queries(sight, sequence, token, key_head * tiling.group + in_group, live)


@triton.jit
def unchain(products: tl.tensor, sequence: Sequence, tiling: Tiling) -> tl.tensor:
    """Returns `products`, through a branch that is never taken.

    Where one product feeds another, Triton divides the first among warps by rows alone. With too few rows
    for that, warps repeat each other's work and spill. Triton does not follow a product through a branch.
    """
    if tiling.few_rows:  # noqa: SIM102 (One condition is compiled in, and the other must not be.)
        if sequence.query_row + sequence.length == -1:
            products = -products
    return products


@triton.jit
def _load_halves(x: Operands, main_rows: Rows, rope_rows: Rows, place: Place, slab: tl.tensor) -> Halves:
    main = load_tile(main_rows, place, slab, x.q.view.pointer.dtype.element_ty)
    rope = main
    if x.has_rope:
        rope = load_tile(rope_rows, place, slab, main.dtype)
    return Halves(main, rope, place)


@triton.jit
def load_queries(x: Operands, place: Place, slab: tl.tensor) -> Halves:
    return _load_halves(x, x.q, x.q_rope, place, slab)


@triton.jit
def load_keys(x: Operands, place: Place, slab: tl.tensor) -> Halves:
    return _load_halves(x, x.k, x.k_rope, place, slab)


@triton.jit
def add_apart(products: tl.tensor, more: tl.tensor) -> tl.tensor:
    """Their sum. Triton would turn a `+` into one product that feeds the other: see `unchain`."""
    return tl.fma(products, 1.0, more)


@triton.jit
def with_sign(scores: tl.tensor, x: Operands) -> tl.tensor:
    return scores if x.sign == 1 else scores * x.sign


@triton.jit
def score(x: Operands, q: Halves, k: Halves, query_axis: tl.constexpr, tiling: Tiling) -> tl.tensor:
    """Scores times the scale's sign, with queries along `query_axis`."""
    zeros = tl.zeros((tiling.keys, tiling.rows) if query_axis else (tiling.rows, tiling.keys), tl.float32)
    scores = add_products(zeros, Slab(q.main, q.place), x.q, Slab(k.main, k.place), x.k, query_axis)
    if x.has_rope:
        q_rope, k_rope = Slab(q.rope, q.place), Slab(k.rope, k.place)
        if tiling.few_rows:
            scores = add_apart(scores, add_products(zeros, q_rope, x.q_rope, k_rope, x.k_rope, query_axis))
        else:
            scores = add_products(scores, q_rope, x.q_rope, k_rope, x.k_rope, query_axis)
    if x.k.scales is not None and q.main.dtype != tl.float32:
        tl.static_assert(query_axis == 0, "FP8 rows get no gradient")
        scores = add_apart(scores, _score_remainders(zeros, x, q, k.place))
    return with_sign(scores, x)


@triton.jit
def add_products(
    total: tl.tensor, q: Slab, q_rows: Rows, k: Slab, k_rows: Rows, query_axis: tl.constexpr
) -> tl.tensor:
    """Adds each query's product with each key. It is rounded the same way along either axis."""
    if query_axis == 0:
        total = add_row_products(total, q, q_rows, k, k_rows)
    elif q.tile.dtype == tl.float32:  # The order of the three TF32 passes follows that of the operands.
        total = tl.trans(add_row_products(tl.trans(total), q, q_rows, k, k_rows))
    else:
        total = add_row_products(total, k, k_rows, q, q_rows)
    return total


@triton.jit
def _score_remainders(total: tl.tensor, x: Operands, q: Halves, keys: Place) -> tl.tensor:
    """The part of the scores that rounding FP8 rows to 16 bits loses. `write_cache`'s rows lose none."""
    groups: tl.constexpr = (x.k.width + _SCALE_GROUP - 1) // _SCALE_GROUP
    scales = load_scales(x.k, keys, tl.arange(0, triton.next_power_of_2(groups)))
    if tl.max(fraction_bits(scales)) != 0:
        size: tl.constexpr = x.k.tile if x.k.tile < _SCALE_GROUP else _SCALE_GROUP
        for group in tl.static_range(groups):  # A nested loop would keep the outer one from being pipelined.
            channel = tl.arange(0, size) + group * size
            pointers, mask = cells_of(x.q, q.place, channel)
            remainders = load_remainders(x.k, keys, channel, tl.arange(0, 1) + group, q.main.dtype)
            total = multiply(tl.load(pointers, mask, 0.0), tl.trans(remainders), total)
    return total
