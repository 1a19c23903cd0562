"""Projections on the CPU. A work item is a block of tokens and outputs of one head, summed in float32.

A few tokens are multiplied with the weight where it lies, in one pass at the memory's speed. For more, it is
first packed into the panels of the register-tile matmul.
"""

from hybridattn.backends.cpu.language import Floats, Matrix, Record, Vec, inline, record, step
from hybridattn.backends.cpu.matmul import ADD, STORE, matmul
from hybridattn.backends.cpu.prefetch import (
    finish_prefetch,
    queue_bytes,
    queue_row,
    queue_rows,
    start_prefetch,
)
from hybridattn.backends.cpu.target import LANES, PANEL
from hybridattn.backends.cpu.team import Worker, claim, has_memory, kernel, new_floats, new_matrix, new_record
from hybridattn.backends.cpu.tensors import (
    Row,
    Tensor,
    for_each_dtype,
    item_bytes,
    load_as,
    locate,
    read_row,
    row_of,
    view_row,
    write_row,
)
from hybridattn.backends.cpu.vectors import (
    add_scaled,
    address_of,
    ceil_div,
    corner,
    fill,
    fma,
    lane_sum,
    load,
    matrix,
    prefetch,
    splat,
    store,
    transpose,
)

_FEW_TOKENS = 16
_DEPTH = min(256, 8192 // PANEL)  # inputs that are multiplied at once, whose panel fits the L1 cache
_STRIP = 120  # tokens, whose inputs stay in the L2 cache
_MOST_TOKENS, _MOST_OUTPUTS = 720, 512  # of an item
_ITEMS_PER_WORKER = 8

Four = tuple[Vec, Vec, Vec, Vec]


@record
class Job(Record):
    x: Tensor  # [B,T,I], or [B,T,H,I]
    weight: Tensor  # [O,I], or [H,O,I]
    bias: Tensor
    out: Tensor


@record
class Block(Record):
    head: int
    first_token: int  # counted through the batch
    tokens: int
    first_output: int
    outputs: int
    weights: int  # the address of the first output's
    output_stride: int
    inputs: Matrix
    panels: Floats
    square: Matrix  # LANES rows of the weight on their way to be transposed
    sums: Matrix
    spare: Floats


@inline
def _token_row(tensor: Tensor, block: Block, token: int, column: int) -> Row:
    b, t = divmod(block.first_token + token, tensor.size1)
    return row_of(tensor, b, t, block.head, column)


@inline
def _weight_row(job: Job, block: Block, output: int, first_input: int) -> Row:
    address = block.weights + output * block.output_stride + first_input * job.weight.step
    return Row(address, job.weight.dtype, job.weight.step)


@inline
def _weight_column(job: Job, block: Block, output: int, first_input: int) -> Row:
    return Row(_weight_row(job, block, output, first_input).address, job.weight.dtype, block.output_stride)


@inline
def _lies_by_columns(job: Job, block: Block) -> bool:
    return block.output_stride < job.weight.step


@inline
def _add_products(weights: Four, x: Vec, sums: Four) -> Four:
    return (
        fma(weights[0], x, sums[0]),
        fma(weights[1], x, sums[1]),
        fma(weights[2], x, sums[2]),
        fma(weights[3], x, sums[3]),
    )


@inline
def _store_sums(out: Floats, sums: Four) -> None:
    out[0], out[1], out[2], out[3] = (
        lane_sum(sums[0]),
        lane_sum(sums[1]),
        lane_sum(sums[2]),
        lane_sum(sums[3]),
    )


@for_each_dtype
def _dot_rows(dtype: int, block: Block, inputs: int) -> None:
    """For a weight with dense rows. Four meet two tokens at a time, while the next four are fetched."""
    stride, zero, pairs = block.output_stride, splat(0.0), ceil_div(block.tokens, 2)
    pace = ceil_div(4 * LANES * item_bytes(dtype), pairs)
    for output in range(0, block.outputs, 4):
        row = block.weights + output * stride
        ahead = row + 4 * stride
        for token in range(0, block.tokens, 2):
            other = min(token + 1, block.tokens - 1)
            first = second = (zero, zero, zero, zero)
            for at in range(0, inputs, LANES):
                for line in range(0, 4 * LANES * item_bytes(dtype), 64):
                    prefetch(ahead + line)
                ahead += pace
                weights = (
                    load_as(dtype, row, at),
                    load_as(dtype, row + stride, at),
                    load_as(dtype, row + 2 * stride, at),
                    load_as(dtype, row + 3 * stride, at),
                )
                first = _add_products(weights, load(block.inputs[token] + at), first)
                second = _add_products(weights, load(block.inputs[other] + at), second)
            _store_sums(block.sums[token] + output, first)
            _store_sums(block.sums[other] + output, second)


@for_each_dtype
def _add_columns(dtype: int, block: Block, inputs: int, stride: int) -> None:
    """For a weight with dense columns, taken four at a time."""
    for token in range(block.tokens):
        fill(block.sums[token], 0.0, block.outputs)
    for first in range(0, inputs, 4):
        column = block.weights + first * stride
        for token in range(block.tokens):
            x, out = block.inputs[token] + first, block.sums[token]
            x0, x1, x2, x3 = splat(x[0]), splat(x[1]), splat(x[2]), splat(x[3])
            for at in range(0, block.outputs, LANES):
                prefetch(column + 4 * stride + 4 * at * item_bytes(dtype))
                total = fma(load_as(dtype, column, at), x0, load(out + at))
                total = fma(load_as(dtype, column + stride, at), x1, total)
                total = fma(load_as(dtype, column + 2 * stride, at), x2, total)
                store(out + at, fma(load_as(dtype, column + 3 * stride, at), x3, total))


@inline
def _panel(block: Block, output: int) -> Matrix:
    return matrix(block.panels + (output & -PANEL) * _DEPTH + output % PANEL, PANEL)


@step
def _pack_panel(job: Job, block: Block, first_output: int, first: int, depth: int) -> None:
    end = min(first_output + PANEL, block.outputs)
    if _lies_by_columns(job, block):
        for i in range(depth):
            column = _weight_column(job, block, first_output, first + i)
            read_row(_panel(block, first_output)[i], column, end - first_output)
        return
    for output in range(first_output, end, LANES):
        for lane in range(min(LANES, end - output)):
            read_row(block.square[lane], _weight_row(job, block, output + lane, first), depth)
        transpose(_panel(block, output), block.square, LANES, depth)


@step
def _queue_weights(job: Job, worker: Worker, block: Block, output: int, first: int) -> None:
    outputs, depth = min(PANEL, block.outputs - output), min(_DEPTH, job.x.width - first)
    if _lies_by_columns(job, block):
        queue_rows(worker, _weight_column(job, block, output, first), job.weight.step, depth, outputs)
    elif depth > 0:
        queue_rows(worker, _weight_row(job, block, output, first), block.output_stride, outputs, depth)


@step
def _multiply_strip(job: Job, worker: Worker, block: Block, first_token: int, first: int) -> None:
    """The first strip packs each panel for the others. Each fetches the next panel and the next strip."""
    tokens, depth = min(_STRIP, block.tokens - first_token), min(_DEPTH, job.x.width - first)
    for token in range(tokens):
        read_row(block.inputs[token], _token_row(job.x, block, first_token + token, first), depth)
    is_last = first_token + _STRIP >= block.tokens
    next_token, next_first = (0, first + _DEPTH) if is_last else (first_token + _STRIP, first)
    next_end = min(next_token + _STRIP, block.tokens) if next_first < job.x.width else 0
    share = ceil_div(_STRIP, ceil_div(block.outputs, PANEL))
    for output in range(0, block.outputs, PANEL):
        if first_token == 0:
            _pack_panel(job, block, output, first, depth)
        following = output + PANEL if output + PANEL < block.outputs else 0
        if first_token == 0 if following else is_last:
            _queue_weights(job, worker, block, following, first if following else next_first)
        else:
            queue_bytes(worker, address_of(_panel(block, following)[0]), 4 * PANEL * depth)
        for token in range(next_token, min(next_token + share, next_end)):
            queue_row(worker, _token_row(job.x, block, token, next_first), depth)
        next_token += share
        shape = (tokens, min(PANEL, block.outputs - output), depth)
        start_prefetch(worker, tokens * PANEL * depth)
        sums, mode = corner(block.sums, first_token, output), ADD if first else STORE
        matmul(worker, sums, block.inputs, _panel(block, output), shape, mode, block.spare)
        finish_prefetch(worker)


@step
def _multiply(job: Job, worker: Worker, block: Block, few: bool) -> None:
    inputs, outputs, dtype = job.x.width, job.out.width, job.weight.dtype
    by_rows = job.weight.step == item_bytes(dtype) and inputs % LANES == 0 and outputs % 4 == 0
    by_columns = block.output_stride == item_bytes(dtype) and inputs % 4 == 0 and outputs % LANES == 0
    if few and (by_rows or by_columns):
        for token in range(block.tokens):
            read_row(block.inputs[token], _token_row(job.x, block, token, 0), inputs)
        if by_rows:
            _dot_rows(dtype, block, inputs)
        else:
            _add_columns(dtype, block, inputs, job.weight.step)
        return
    for first in range(0, inputs, _DEPTH):
        for first_token in range(0, block.tokens, _STRIP):
            _multiply_strip(job, worker, block, first_token, first)


@step
def _block_sizes(job: Job, workers: int, tokens: int, heads: int) -> tuple[int, int]:
    """Even cuts of the tokens and the outputs, fine enough to share out."""
    rows = ceil_div(ceil_div(tokens, ceil_div(tokens, _MOST_TOKENS)), 6) * 6
    wanted = ceil_div(_ITEMS_PER_WORKER * workers, heads * ceil_div(tokens, rows))
    cuts = max(wanted, ceil_div(job.out.width, _MOST_OUTPUTS))
    return rows, ceil_div(job.out.width, cuts * PANEL) * PANEL


@kernel
def forward(job: Job, worker: Worker) -> None:
    tokens, outputs, per_head = job.x.size0 * job.x.size1, job.out.width, job.weight.axes == 3
    heads, few = job.weight.size0 if per_head else 1, tokens <= _FEW_TOKENS
    if tokens * heads * outputs == 0:
        return
    rows, columns = _block_sizes(job, worker.size, tokens, heads)
    block = Block(new_record(worker))
    block.output_stride = job.weight.stride1 if per_head else job.weight.stride0
    block.inputs = new_matrix(worker, min(rows, _STRIP), job.x.width if few else _DEPTH)
    block.panels, block.square = new_floats(worker, columns * _DEPTH), new_matrix(worker, LANES, _DEPTH)
    block.sums, block.spare = new_matrix(worker, rows, columns), new_floats(worker, columns)
    if not has_memory(worker):
        return
    row_blocks, column_blocks = ceil_div(tokens, rows), ceil_div(outputs, columns)
    for item in claim(worker, heads * row_blocks * column_blocks):
        block.head, place = divmod(item, row_blocks * column_blocks)
        block.first_token, block.first_output = place // column_blocks * rows, place % column_blocks * columns
        block.tokens = min(rows, tokens - block.first_token)
        block.outputs = min(columns, outputs - block.first_output)
        block.weights = locate(job.weight, block.head) + block.first_output * block.output_stride
        _multiply(job, worker, block, few)
        for token in range(block.tokens):
            if job.bias.present:
                bias = view_row(block.spare, row_of(job.bias, block.first_output), block.outputs)
                add_scaled(block.sums[token], bias, 1.0, block.outputs)
            write_row(_token_row(job.out, block, token, block.first_output), block.sums[token], block.outputs)
