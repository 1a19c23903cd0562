"""A sequence's bits depend on that sequence alone: not on its batch, pages, threads or later tokens."""

import pytest
import torch
from op_cases import ALL_OPS, DIFFERENTIABLE, outcome, sample, selected_inputs, two_source_inputs
from support import (
    TOKEN_INPUTS,
    assert_same_bits,
    attention_inputs,
    bounds,
    gradients,
    indexer_inputs,
    lay_out,
    map_tensors,
    mla_inputs,
    sparse_inputs,
    tensors_in,
)

pytestmark = pytest.mark.interpret(dtype=[torch.float16])

PER_TOKEN = {*TOKEN_INPUTS, "indices", "weights", "save_slots"}
PER_SEQUENCE = {"initial_state", "history", "fresh"}
CACHES = {"mla": "kv", "sparse_mla": "kv", "index_topk": "k"}
SEQUENCE_OPS = [
    "kda",
    "kda_summary",
    "causal_conv1d",
    "kda_update",
    "causal_conv1d_update",
    "attention",
    *CACHES,
]


def ragged(ops, name, dtype, page_size=16):
    """Five sequences, two of them decoding, long enough that compiled kernels split their work."""
    queries = ops.size([1, 150, 0, 1, 7], [1, 18, 0, 1, 3])
    keys = ops.size([5000, 1300, 4, 17, 16], [300, 33, 4, 17, 16])
    layout = {"dtype": dtype, "page_size": page_size}
    if name == "attention":
        return attention_inputs(queries, keys, rope=16, dtype=dtype)
    if name == "mla":
        return mla_inputs(queries, keys, **layout)
    if name == "sparse_mla":
        return sparse_inputs(queries, keys, ops.size(1100, 40), **layout)
    if name == "index_topk":
        inputs = indexer_inputs(queries, keys, ops.size(200, 10), **layout)
        # Keys this alike differ by rounding alone, so a change in the order of sums changes the selection.
        inputs["k"] = (torch.randn(32) + inputs["k"] * torch.finfo(dtype).eps).to(dtype)
        return {**inputs, "q": torch.randn_like(inputs["q"])}
    return sample(name, ops.size([1, 700, 0, 1, 7], [1, 66, 0, 1, 3]), dtype=dtype)


def pick(name, inputs, order):
    """A new packed batch of the sequences numbered in `order`, in newly shuffled pages."""

    def repack(tensor, boundaries):
        parts = tensor.split(inputs[boundaries].diff().tolist(), 1)
        return torch.cat([parts[n] for n in order], 1)

    packed_keys = {"k", "v"} if name == "attention" else set()
    picked = {
        key: bounds(inputs[key].diff()[order].tolist()) for key in inputs if key.startswith("cu_seqlens")
    }
    for key in inputs.keys() & PER_TOKEN - packed_keys - {CACHES.get(name)}:
        picked[key] = repack(inputs[key], "cu_seqlens")
    for key in packed_keys:
        picked[key] = map_tensors(lambda rows: repack(rows, "cu_seqlens_k"), inputs[key])
    for key in inputs.keys() & PER_SEQUENCE:
        picked[key] = inputs[key][order]
    for key in inputs.keys() & {"states", "histories"}:
        picked[key], picked["slots"] = inputs[key][inputs["slots"][order]], torch.arange(len(order))
    if name in CACHES:
        cache, table = inputs[CACHES[name]], inputs.get("page_table")
        rows = cache if table is None else cache[table.clamp(0, len(cache) - 1)].flatten(1, 2)
        sequences = [rows[n, : inputs["seq_lens"][n]] for n in order]
        picked[CACHES[name]], layout = lay_out(sequences, None if table is None else cache.shape[1])
        picked.update(layout)
    return {**inputs, **picked}


def results_by_sequence(ops, name, inputs):
    results = outcome(ops, name, inputs)
    batch, tokens = tensors_in(inputs)[0].shape[:2]
    lengths = [tokens] * batch if inputs["cu_seqlens"] is None else inputs["cu_seqlens"].diff().tolist()
    per_token = {"kda_summary": 0, "attention": 2, "mla": 2, "sparse_mla": 2}.get(name, 1)
    parts = [result.flatten(0, 1).split(lengths) for result in results[:per_token]]
    parts += [result[inputs.get("slots", slice(None))] for result in results[per_token:]]
    return list(zip(*parts))


def check_batches(ops, name, inputs):
    expected = results_by_sequence(ops, name, inputs)
    for order in ([0], [1], [4, 3, 3, 0, 4]):
        picked = pick(name, inputs, order)
        if len(order) == 1:
            picked["cu_seqlens"] = None
        assert_same_bits(
            results_by_sequence(ops, name, picked), [expected[n] for n in order], name=str(order)
        )


@pytest.mark.parametrize("name", SEQUENCE_OPS)
def test_alone_reordered_or_repeated_in_other_pages(kernels, name, dtype):
    check_batches(kernels, name, ragged(kernels, name, dtype))


def ragged_groups(ops, dtype):
    """Sequences of 1 and 2 tokens have so few queries for each key head that the CPU streams them."""
    queries = ops.size([1, 150, 0, 2, 7], [1, 18, 0, 2, 3])
    keys = ops.size([3000, 700, 4, 417, 16], [300, 33, 4, 17, 16])
    return attention_inputs(queries, keys, heads=6, key_heads=2, dtype=dtype)


def test_grouped_queries_alone_reordered_or_repeated(kernels, dtype):
    check_batches(kernels, "attention", ragged_groups(kernels, dtype))


@pytest.mark.parametrize("name", CACHES)
def test_the_size_of_a_flat_cache_changes_nothing(kernels, name):
    inputs = ragged(kernels, name, torch.float32, page_size=None)
    expected = results_by_sequence(kernels, name, inputs)
    assert_same_bits(results_by_sequence(kernels, name, pick(name, inputs, [3, 4])), expected[3:])


@pytest.mark.parametrize("name", SEQUENCE_OPS)
def test_a_large_unpacked_decode_batch_equals_a_small_packed_one(kernels, name):
    inputs, repeats = ragged(kernels, name, torch.float32), kernels.size(20, 2)
    expected = results_by_sequence(kernels, name, pick(name, inputs, [0, 3]))
    batch = {**pick(name, inputs, [0, 3] * repeats), "cu_seqlens": None}
    keys = {"k", "v"} if name == "attention" else {CACHES.get(name)}
    batch.update({key: batch[key].transpose(0, 1) for key in batch.keys() & PER_TOKEN - keys})
    assert_same_bits(results_by_sequence(kernels, name, batch), expected * repeats)


@pytest.mark.parametrize("name", ["kda_gate", "gated_rms_norm", "merge_attention"])
def test_a_token_alone_equals_itself_in_a_batch(kernels, name, dtype):
    inputs = sample(name, (3, kernels.size(301, 7)), dtype=dtype)
    token = (slice(2, 3), slice(5, 6))
    alone = {key: inputs[key][token] for key in inputs.keys() & {"raw", "x", "gate"}}
    alone.update({key: inputs[key][:, *token] for key in inputs.keys() & {"outputs", "lses"}})
    expected = [result[token] for result in outcome(kernels, name, inputs)]
    assert_same_bits(outcome(kernels, name, {**inputs, **alone}), expected)


@pytest.fixture
def restore_threads():
    threads = torch.get_num_threads()
    yield
    torch.set_num_threads(threads)


@pytest.mark.usefixtures("restore_threads")
@pytest.mark.parametrize("name", ALL_OPS)
def test_thread_count_changes_nothing(cpu_kernels, name):
    inputs = ragged(cpu_kernels, name, torch.float32) if name in SEQUENCE_OPS else sample(name, (3, 3001))
    batches = [inputs, *(pick(name, inputs, [n]) for n in (0, 1) if name in SEQUENCE_OPS)]
    results = []
    for threads in (1, 2, 3, 7):
        torch.set_num_threads(threads)
        results.append([outcome(cpu_kernels, name, batch) for batch in batches])
    assert_same_bits(results[1:], results[:1] * 3)


@pytest.mark.usefixtures("restore_threads")
@pytest.mark.parametrize("size", [1, 1e37], ids=["usual", "sums that overflow"])
def test_thread_count_changes_nothing_for_grouped_queries(cpu_kernels, size):
    inputs, results = ragged_groups(cpu_kernels, torch.bfloat16), []
    inputs["v"] = inputs["v"].abs() * size
    batches = [inputs, pick("attention", inputs, [0]), pick("attention", inputs, [3])]
    for threads in (1, 2, 7):
        torch.set_num_threads(threads)
        results.append([cpu_kernels.attention(**batch) for batch in batches])
    assert all(out.isfinite().all() for out, _ in results[0])
    assert_same_bits(results[1:], results[:1] * 2)


@pytest.mark.usefixtures("restore_threads")
def test_thread_count_changes_nothing_for_compressed_and_block_sparse_models(cpu_kernels):
    calls = [
        ("mla", two_source_inputs([2, 1], [9000, 70], sparse=False, window=200, dtype=torch.bfloat16)),
        ("attention", selected_inputs([1, 150], [900, 150])),
        ("index_topk", {**indexer_inputs([1, 3], [9000, 70], 9), "head_groups": 2, "local_units": 1}),
    ]
    results = []
    for threads in (1, 3):
        torch.set_num_threads(threads)
        results.append([cpu_kernels.check(name, inputs) for name, inputs in calls])
    assert_same_bits(*results)
    for name, inputs in calls[:2]:
        cpu_kernels.check_gradients(name, inputs)


@pytest.fixture
def deterministic_algorithms():
    before = torch.are_deterministic_algorithms_enabled()
    torch.use_deterministic_algorithms(True)
    yield
    torch.use_deterministic_algorithms(before)


@pytest.mark.usefixtures("deterministic_algorithms")
@pytest.mark.parametrize("name", ALL_OPS)
def test_every_result_is_written_whatever_new_memory_held(kernels, name):
    # In this mode, PyTorch fills new tensors with NaN or the largest integer.
    inputs = sample(name, [1, 0, 5], cached=0)
    assert all((result.abs() < 1e6).all() for result in outcome(kernels, name, inputs))
    if name in DIFFERENTIABLE:
        kernels.check_gradients(name, inputs)


@pytest.mark.usefixtures("restore_threads")
@pytest.mark.parametrize("name", DIFFERENTIABLE)
def test_gradients_repeat_bit_for_bit(native_kernels, name, request):
    if native_kernels.device == "cuda":
        request.getfixturevalue("deterministic_algorithms")
    torch.set_num_threads(3)
    inputs = sample(name, [1, 300, 70])
    seeds = [torch.randn_like(result) for result in outcome(native_kernels, name, inputs)]
    runs = [gradients(getattr(native_kernels, name), inputs, seeds) for _ in range(4)]
    assert_same_bits(runs[1:], runs[:1] * 3)


@pytest.mark.parametrize("cut", [5, 37, 65])
@pytest.mark.parametrize("name", ["kda", "causal_conv1d"])
def test_later_tokens_never_change_earlier_recurrent_outputs(kernels, name, dtype, cut):
    inputs, others = (sample(name, (1, min(cut + 11, 70)), dtype=dtype) for _ in range(2))
    expected = outcome(kernels, name, inputs)[0][:, :cut]
    # A kernel must not choose its method by looking at how strong the later gates are.
    for key in inputs.keys() & TOKEN_INPUTS:
        inputs[key][:, cut:] = others[key][:, cut:] * {"g": 3e4, "v": 100, "x": 100}.get(key, 1)
    assert_same_bits(outcome(kernels, name, inputs)[0][:, :cut], expected)


@pytest.mark.interpret(cut=[5])
@pytest.mark.parametrize("cut", [5, 37])
@pytest.mark.parametrize("name", ["attention", *CACHES])
def test_later_tokens_never_change_earlier_attention(kernels, name, dtype, cut):
    tokens, cached = cut + kernels.size(11, 4), kernels.size(1000, 20)
    inputs = sample(name, (1, tokens), cached=cached, dtype=dtype)
    if name == "sparse_mla":
        # All queries start with one selection, so that a kernel may share their loads.
        inputs.update(indices=torch.randperm(-(-(cached + tokens) // 8)).repeat(1, tokens, 1), block_size=8)
    expected = [result[:, :cut] for result in outcome(kernels, name, inputs)]
    inputs["q"][:, cut:] *= -30
    if name == "attention":
        for rows in tensors_in((inputs["k"], inputs["v"])):
            rows[:, cached + cut :] *= -30
    else:
        later = torch.arange(cached + cut, cached + tokens)
        inputs[CACHES[name]][inputs["page_table"][0, later // 8], later % 8] *= -30
    if name == "sparse_mla":
        inputs["indices"][:, cut:] = torch.randint_like(inputs["indices"][:, cut:], -1, 3)
    assert_same_bits([result[:, :cut] for result in outcome(kernels, name, inputs)], expected)


@pytest.mark.parametrize("name", SEQUENCE_OPS)
def test_a_neighbour_full_of_nan_changes_nothing(kernels, name):
    inputs = sample(name, [3, 5, 2], cached=0)
    expected = results_by_sequence(kernels, name, inputs)
    for key in inputs.keys() & TOKEN_INPUTS - {CACHES.get(name)}:
        for tensor in tensors_in(inputs[key]):
            tensor[:, 3:8] = torch.nan
    if name in CACHES:
        inputs[CACHES[name]][inputs["page_table"][1, 0]] = torch.nan
    assert_same_bits(results_by_sequence(kernels, name, inputs)[::2], expected[::2])
