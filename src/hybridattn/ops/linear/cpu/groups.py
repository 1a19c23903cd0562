"""Groups of tokens that meet the same weights, and how they are laid out for the product.

Weights are read where they lie, so it is the tokens that are rearranged, once for all outputs:

- A *few* tokens stay in rows. Their products run at the speed at which memory delivers the weights.
- More are transposed into panels [words, PANEL], which puts tokens on the lanes of the register tile.
- A tile that is only one vector wide is bound by its loads. So up to 16 tokens take four lanes each, which
  hold a *quad* of four consecutive words.

A *word* is a float32, or two neighbouring bfloat16 where the CPU has dot products for them.
A *round* is as many groups as fit the team's shared scratch. It is packed, and then multiplied.
"""

from typing import NamedTuple

from hybridattn.backends.cpu.language import Floats, Ints, Matrix, Record, inline, record, size_of, step
from hybridattn.backends.cpu.target import BF16_DOT, LANES, PANEL
from hybridattn.backends.cpu.team import Worker, new_matrix, new_record, private_bytes, shared_bytes
from hybridattn.backends.cpu.team import spread_stride as spread
from hybridattn.backends.cpu.tensors import (
    BFLOAT16,
    FLOAT32,
    Row,
    Tensor,
    integer_at,
    is_dense,
    item_bytes,
    read_row,
    write_row,
)
from hybridattn.backends.cpu.vectors import (
    PAIR,
    address_of,
    ceil_div,
    copy_quad,
    floats_at,
    matrix,
    transpose,
    whole_vectors,
)
from hybridattn.ops.linear.cpu.weights import block_of, count_outputs

FEW_TOKENS = 12 if LANES == 16 else 16
_FEW_IF_IN_WORDS = 4 if LANES == 16 else FEW_TOKENS  # Panels then read at the speed of memory too.
_QUAD_TOKENS = PANEL // 4 if LANES == 16 else 0
MOST_TOKENS = 512  # of a group
CACHED_PANEL_BYTES = 640 << 10  # Deeper panels leave the L2 cache, so they are multiplied in parts.
_MOST_GROUPS = 64
_ROUND_BYTES = 4 << 20


class Packed(NamedTuple):
    address: int
    tokens: int
    width: int
    few: bool
    quads: bool
    paired: bool


@record
class Group(Record):
    owner: int  # the head or the expert whose weights it meets
    first: int  # counted through all owners' tokens
    tokens: int
    few: bool
    quads: bool
    paired: bool
    inputs: int  # the address of its packed tokens
    hidden: int  # and that of an MLP's packed activations


_GROUP_BYTES = size_of(Group)


@record
class Round(Record):
    groups: Group
    count: int
    longest: int  # the tokens of its largest group
    width: int
    hidden_width: int
    most_tokens: int
    narrow: bool  # The tokens are bfloat16, and the CPU has dot products for them.
    streams: bool  # Every weight can be multiplied with a few tokens.
    streams_pairs: bool
    wide: bool  # Every weight is float32.
    in_words: bool  # Every weight's rows are already the words that panels meet.
    in_quads: bool  # Those rows are whole quads without gaps, and short enough for a cached panel.
    pool: int
    capacity: int
    square: Matrix  # a vector's worth of tokens on their way to be transposed


@inline
def words_in(count: int, paired: bool) -> int:
    return (count + 1) >> 1 if paired else count


@inline
def token_rows(packed: Packed) -> Matrix:
    return matrix(floats_at(packed.address), spread(packed.width))


@inline
def panel_at(packed: Packed, token: int, word: int) -> Matrix:
    words = whole_vectors(words_in(packed.width, packed.paired))
    return matrix(
        floats_at(packed.address) + ((token & -PANEL) * words + word * PANEL + token % PANEL), PANEL
    )


@inline
def quads_at(packed: Packed, word: int) -> Matrix:
    return matrix(floats_at(packed.address) + word * (PANEL // 4), PANEL)


@inline
def inputs_of(batch: Round, group: Group) -> Packed:
    return Packed(group.inputs, group.tokens, batch.width, group.few, group.quads, group.paired)


@inline
def hidden_of(batch: Round, group: Group) -> Packed:
    return Packed(group.hidden, group.tokens, batch.hidden_width, group.few, group.quads, group.paired)


@step
def _panel_bytes(width: int, paired: bool) -> int:
    return 4 * PANEL * whole_vectors(words_in(width, paired))


@step
def _packed_bytes(packed: Packed) -> int:
    if packed.few:
        return 4 * packed.tokens * spread(packed.width) if packed.width else 0
    panel = _panel_bytes(packed.width, packed.paired)
    return panel // 4 if packed.quads else panel * ceil_div(packed.tokens, PANEL)


@step
def new_round(worker: Worker, x: Tensor, hidden_width: int) -> Round:
    batch = Round(new_record(worker))
    batch.width, batch.hidden_width = x.width, hidden_width
    batch.narrow, batch.streams, batch.streams_pairs = BF16_DOT and x.dtype == BFLOAT16, True, True
    batch.wide = batch.in_words = batch.in_quads = True
    panel_bytes = _panel_bytes(x.width + hidden_width + 4 * LANES, batch.narrow)
    batch.most_tokens = min(max(2 * _ROUND_BYTES // panel_bytes, 1) * PANEL, MOST_TOKENS)
    unpaired_bytes = _panel_bytes(x.width + hidden_width + 64, False)
    batch.capacity = max(_ROUND_BYTES, max(batch.most_tokens // PANEL * panel_bytes, unpaired_bytes))
    batch.pool = shared_bytes(worker, batch.capacity)
    batch.groups = Group(private_bytes(worker, _MOST_GROUPS * _GROUP_BYTES))
    batch.square = new_matrix(worker, LANES, max(x.width, hidden_width))
    return batch


@step
def admit(batch: Round, weight: Tensor) -> None:
    """Notes which layouts suit one of the weights that the round's groups will meet."""
    outputs, stride = count_outputs(weight), block_of(weight, 0, 0, 0).stride
    by_rows = is_dense(weight, weight.dtype) and weight.width % LANES == 0
    by_columns = stride == item_bytes(weight.dtype) < weight.step and weight.width % 4 == outputs % LANES == 0
    batch.wide = batch.wide and weight.dtype == FLOAT32
    batch.streams = batch.streams and (by_rows or by_columns)
    batch.streams_pairs = batch.streams_pairs and is_dense(weight, BFLOAT16) and weight.width % PAIR == 0
    dtype, whole = BFLOAT16 if batch.narrow else FLOAT32, (weight.width * weight.step | stride) & 3 == 0
    batch.in_words = batch.in_words and is_dense(weight, dtype) and whole and stride >= weight.step
    is_run = stride == weight.width * weight.step and stride % 16 == 0
    batch.in_quads = batch.in_quads and batch.in_words and is_run and stride * LANES <= CACHED_PANEL_BYTES


@step
def sort_picks(chosen: Tensor, ends: Ints, picks: Ints, experts: int) -> None:
    """Lists `token * top_k + rank` by expert. Every worker sorts for itself, rather than wait for one."""
    tokens, top_k = chosen.size0, chosen.size1
    for expert in range(experts + 2):
        ends[expert] = 0
    for token in range(tokens):
        for rank in range(top_k):
            ends[integer_at(chosen, token, rank) + 1] += 1
    for expert in range(experts + 1):
        ends[expert + 1] += ends[expert]
    # Each entry now starts its expert's run, and moves to its end as the run fills.
    for token in range(tokens):
        for rank in range(top_k):
            expert = integer_at(chosen, token, rank)
            picks[ends[expert]] = token * top_k + rank
            ends[expert] += 1


@inline
def _choose_layout(batch: Round, group: Group) -> None:
    group.few = batch.streams and group.tokens <= (_FEW_IF_IN_WORDS if batch.in_words else FEW_TOKENS)
    group.quads = batch.in_quads and not group.few and group.tokens <= _QUAD_TOKENS
    # Under autocast, rounding float32 weights to pairs pays only for many tokens.
    repays_pairs = not batch.wide or group.tokens > PAIR
    group.paired = batch.narrow and (batch.streams_pairs if group.few else repays_pairs)


@step
def fill_round(batch: Round, first: int, ends: Ints, owners: int) -> int:
    """Makes groups of the tokens from `first` on, where owner `i` has those up to `ends[i]`.

    Returns the first token that did not fit.
    """
    batch.count, batch.longest, owner, free = 0, 0, 0, batch.pool
    while first < ends[owners - 1] and batch.count < _MOST_GROUPS:
        while ends[owner] <= first:
            owner += 1
        left = ends[owner] - first
        tokens = min(left, ceil_div(left, ceil_div(left, batch.most_tokens) * PANEL) * PANEL)
        group = batch.groups[batch.count]
        group.owner, group.first, group.tokens, group.inputs = owner, first, tokens, free
        _choose_layout(batch, group)
        group.hidden = free + _packed_bytes(inputs_of(batch, group))
        free = group.hidden + _packed_bytes(hidden_of(batch, group))
        if free > batch.pool + batch.capacity:
            break
        batch.count, batch.longest, first = batch.count + 1, max(batch.longest, tokens), first + tokens
    return first


@inline
def round_to_words(row: Floats, count: int, paired: bool) -> None:
    """Turns float32 numbers, padded with zeros to a whole vector, into words in the same place."""
    if paired:
        write_row(Row(address_of(row), BFLOAT16, 2), row, whole_vectors(count))


@step
def read_words(out: Floats, row: Row, count: int, paired: bool) -> None:
    """`out` needs room for `count` floats."""
    if paired and row.dtype == BFLOAT16 and row.step == 2 and count & 1 == 0:
        read_row(out, Row(row.address, FLOAT32, 4), count >> 1)
    else:
        read_row(out, row, count)
        round_to_words(out, count, paired)


# A group is packed in slices of LANES tokens: read each into its `slice_row`, and then `close_slice`.


@inline
def slice_row(batch: Round, packed: Packed, token: int) -> Floats:
    return token_rows(packed)[token] if packed.few else batch.square[token % LANES]


@step
def close_slice(batch: Round, packed: Packed, first_token: int) -> None:
    words = words_in(packed.width, packed.paired)
    if packed.quads:
        for word in range(0, words, 4):
            for token in range(packed.tokens):
                copy_quad(quads_at(packed, word)[0] + 4 * token, batch.square[token] + word)
    elif not packed.few:
        transpose(panel_at(packed, first_token, 0), batch.square, LANES, words)
