"""What attention's forward and backward kernels share: operands, tiles of queries and keys, and scores."""

from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from hybridattn.backends.triton.batches import find_tile
from hybridattn.backends.triton.views import at, constant, seal, unseal, view
from hybridattn.ops.attention.triton.tiles import Form, Shape
from hybridattn.ops.rows.triton.tiles import (
    MOST_KEYS,
    Layout,
    Place,
    Rows,
    Sequence,
    add_row_products,
    fp8_fields,
    load_tile,
    place_keys,
    rows_of,
    visible_range,
)

LOG2_E = tl.constexpr(1.4426950408889634)
_MOST_KEYS = tl.constexpr(MOST_KEYS)


class Inputs(NamedTuple):
    """The op's tensors, with rows cut into halves that fill tiles, and FP8 rows into their fields."""

    q: Tensor
    q_rope: Tensor | None
    k: Tensor
    k_rope: Tensor | None
    v: Tensor
    scales: Tensor | None
    indices: Tensor | None


class Operands(NamedTuple):
    """`Inputs` as a kernel takes them."""

    q: Any
    q_rope: Any
    k: Any
    k_rope: Any
    v: Any
    indices: Any
    listed: Any  # sealed: how many tokens a query's units hold
    has_rope: Any  # a constant


class Queries(NamedTuple):
    place: Place
    token: Any  # counted within the sequence
    low: Any  # Each row sees the keys from `low` to before `high`.
    high: Any


class Keys(NamedTuple):
    place: Place
    key: Any  # counted within the sequence


class Halves(NamedTuple):
    main: Any
    rope: Any  # repeats `main` where there is no rope half


def prepare(
    tensors: tuple[Any, ...], paged: bool, value_dim: int, block_size: int, window: int, causal: bool
) -> tuple[Inputs, Shape]:
    """Takes the op's (q, q_rope, k, k_rope, v, indices)."""
    q, q_rope, k, k_rope, v, indices = tensors
    scales, width = None, q.shape[3]
    if k.dtype is torch.uint8:
        k, scales, k_rope = fp8_fields(k, width)
    elif q_rope is None:
        # 576 channels fill two tiles, of 512 and 64, but would waste most of one of 1024.
        main = 1 << width.bit_length() - 1
        if main >= 16 and 0 < width - main <= 64 and (v is not None or value_dim <= main):
            (q, q_rope), (k, k_rope) = cut(q, main), cut(k, main)
    if indices is not None and indices.shape[2] * block_size > MOST_KEYS:
        raise ValueError(
            f"indices lists over {MOST_KEYS} tokens a query, the most that backend 'triton' takes"
        )
    shape = Shape(
        heads=q.shape[2],
        key_dim=q.shape[3],
        rope_dim=0 if q_rope is None else q_rope.shape[3],
        value_dim=value_dim,
        itemsize=q.element_size(),
        shared=v is None,
        fp8=scales is not None,
        paged=paged,
        block_size=0 if indices is None else block_size,
        window=min(window, MOST_KEYS),
        causal=causal,
    )
    return Inputs(q, q_rope, k, k_rope, k[..., :value_dim] if v is None else v, scales, indices), shape


def cut(rows: Tensor, main: int) -> tuple[Tensor, Tensor]:
    return rows[..., :main], rows[..., main:]


def listed_by(inputs: Inputs, form: Form) -> int:
    return seal(0 if inputs.indices is None else inputs.indices.shape[2] * form.block_size)


def operands_of(inputs: Inputs, form: Form) -> Operands:
    return Operands(
        rows_of(inputs.q, form.key_tile),
        rows_of(inputs.q_rope, form.rope_tile),
        rows_of(inputs.k, form.key_tile, inputs.scales),
        rows_of(inputs.k_rope, form.rope_tile),
        rows_of(inputs.v, form.value_tile, inputs.scales),
        view(inputs.indices),
        listed_by(inputs, form),
        constant(inputs.q_rope is not None),
    )


@triton.jit
def find_query_tile(layout: Layout, tiles: tl.tensor, form: Form) -> tl.tuple:
    """This program's sequence, first token, block of heads and chunk of channels.

    Programs that read the same keys run side by side, and the last queries, which see the most, run first.
    """
    program = tl.program_id(0) // form.chunks
    if form.shared:
        tile, head_block = program // form.head_blocks, program % form.head_blocks
    else:
        tile, head_block = program % tiles, (program // tiles).to(tl.int32)
    number, token = find_tile(layout.queries, tiles - 1 - tile, form.tokens)
    return number, token.to(tl.int32), head_block, tl.program_id(0) % form.chunks


@triton.jit
def query_tile(
    layout: Layout, sequence: Sequence, first_token: tl.tensor, head_block: tl.tensor, form: Form
) -> Queries:
    return queries_at(
        layout, sequence, first_token, head_block, tl.arange(0, form.tokens * form.tile_heads), form
    )


@triton.jit
def queries_at(
    layout: Layout,
    sequence: Sequence,
    first_token: tl.tensor,
    head_block: tl.tensor,
    row: tl.tensor,
    form: Form,
) -> Queries:
    token, head = first_token + row // form.tile_heads, head_block * form.tile_heads + row % form.tile_heads
    live = (token < sequence.queries) & (head < form.heads)
    low, high = visible_range(layout, sequence, token, form.causal, form.window)
    place = Place(sequence.query_page, sequence.query_row + token, head, live)
    return Queries(place, token, tl.where(live, low, _MOST_KEYS), tl.where(live, high, 0))


@triton.jit
def entries_to_walk(x: Operands, low: tl.tensor, high: tl.tensor, form: Form) -> tl.tuple:
    """The range of entries that holds the keys from `low` to `high`. Dense entries are the keys."""
    if form.block_size > 0:
        low, high = low * 0, tl.where(low < high, unseal(x.listed).to(tl.int32), 0)
    return low, high


@triton.jit
def keys_at(
    x: Operands,
    layout: Layout,
    sequence: Sequence,
    token: tl.tensor,
    head: tl.tensor,
    entry: tl.tensor,
    end: tl.tensor,
    low: tl.tensor,
    high: tl.tensor,
    form: Form,
) -> Keys:
    """The keys at some entries. Live ones are listed before `end`, and lie in `low:high`."""
    key, live = entry, entry < end
    if form.block_size > 0:
        entry = entry.to(tl.uint32)
        listed = (sequence.query_page, sequence.query_row + token, entry // form.block_size)
        unit = tl.load(at(x.indices, listed), live, -1)
        live = (unit >= 0) & (unit < (high + form.block_size - 1) // form.block_size)
        key = tl.where(live, unit, 0).to(tl.int32) * form.block_size + (entry % form.block_size).to(tl.int32)
        live = live & (key >= low) & (key < high)
    return Keys(place_keys(layout, sequence, key, head, live), key)


@triton.jit
def counts(queries: Queries, keys: Keys, query_axis: tl.constexpr, form: Form) -> tl.tensor:
    """A mask of the pairs that count, with queries along `query_axis`."""
    counted = tl.expand_dims(keys.place.live, query_axis)
    if form.block_size == 0:
        key = tl.expand_dims(keys.key, query_axis)
        counted = counted & (key < tl.expand_dims(queries.high, 1 - query_axis))
        if form.window > 0:
            counted = counted & (key >= tl.expand_dims(queries.low, 1 - query_axis))
    return counted


@triton.jit
def unchain(products: tl.tensor, sequence: Sequence, form: Form) -> tl.tensor:
    """Returns `products`, through a branch that is never taken.

    Where one product feeds another, Triton shares out the first among warps by rows alone. With too few rows
    for that, warps repeat each other's work and spill. It does not follow a product through a branch.
    """
    if form.few_rows:  # noqa: SIM102 (One condition is compiled in, and the other must not be.)
        if sequence.query_row + sequence.length == -1:
            products = -products
    return products


@triton.jit
def drop_unseen(layout: Layout, queries: Queries, keys: Keys, form: Form) -> Keys:
    """Windows at scattered positions leave gaps, whose rows may hold NaN and so must not be read."""
    live = keys.place.live
    if layout.positions is not None and form.window > 0 and form.tokens > 1:
        live = tl.max(counts(queries, keys, 0, form).to(tl.int32), 0) > 0
    return Keys(Place(keys.place.page, keys.place.row, keys.place.head, live), keys.key)


@triton.jit
def load_halves(x: Operands, main_rows: Rows, rope_rows: Rows, place: Place, chunk: tl.tensor) -> Halves:
    main = load_tile(main_rows, place, chunk, x.q.view.pointer.dtype.element_ty)
    rope = main
    if x.has_rope:
        rope = load_tile(rope_rows, place, chunk, main.dtype)
    return Halves(main, rope)


@triton.jit
def score(
    x: Operands,
    q: Halves,
    queries: Place,
    k: Halves,
    keys: Place,
    scale: tl.tensor,
    query_axis: tl.constexpr,
    form: Form,
) -> tl.tensor:
    """Logits in base 2, with queries along `query_axis`."""
    factor = scale * LOG2_E
    if query_axis == 0:
        logits = _score(x, q, x.q, x.q_rope, queries, k, x.k, x.k_rope, keys, factor, form)
    else:
        logits = _score(x, k, x.k, x.k_rope, keys, q, x.q, x.q_rope, queries, factor, form)
    return logits


@triton.jit
def _score(
    x: Operands,
    left: Halves,
    left_rows: Rows,
    left_rope: Rows,
    left_place: Place,
    right: Halves,
    right_rows: Rows,
    right_rope: Rows,
    right_place: Place,
    factor: tl.tensor,
    form: Form,
) -> tl.tensor:
    zeros = tl.zeros((left.main.shape[0], right.main.shape[0]), tl.float32)
    main = add_row_products(zeros, left.main, left_rows, left_place, right.main, right_rows, right_place)
    if not x.has_rope:
        logits = main * factor
    elif form.few_rows:  # Neither product may feed the other: see `unchain`.
        rope = add_row_products(zeros, left.rope, left_rope, left_place, right.rope, right_rope, right_place)
        logits = main * factor + rope * factor
    else:
        both = add_row_products(main, left.rope, left_rope, left_place, right.rope, right_rope, right_place)
        logits = both * factor
    return logits
