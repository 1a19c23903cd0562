"""Attention, the indexer, merging and cache writes, compiled ahead of time at real models' shapes."""

import pytest
from ahead_of_time import ARCHITECTURES, assert_fits, compile_case, meta, variants_of
from attention_cases import (
    at_sizes,
    index,
    select_by_key_head,
    serve_dense,
    serve_grouped,
    serve_sparse,
    serve_with_every_option,
    train_compressed,
    train_expanded,
    train_grouped,
    train_sparse,
    write_and_merge,
)

# Bytes a thread. Hopper's 64-row tiles keep 128 or more sums in each thread's registers.
FORWARD_SPILL_LIMIT, BACKWARD_SPILL_LIMIT = 256, 768
each_architecture = pytest.mark.parametrize("architecture", ARCHITECTURES)


def assert_streams_into_tensor_cores(kernel, instruction):
    assert kernel.wide_loads and not kernel.narrow_loads, kernel
    assert any(x.startswith(instruction) and ".bf16" in x for x in kernel.tensor_core_instructions), kernel


def large_tiles_use(architecture):
    return "wgmma" if architecture == 90 else "mma.sync"


def check_forward(kernels, architecture, latent=True):
    attend = "attend_on_hopper" if latent and architecture == 90 else "_attend"
    # Prefill, short prefill and decoding. The last two share their kernels where their tiles are the same.
    prefill, *split = kernels
    assert prefill.name == attend
    assert [x.name for x in split] in ([attend, "merge_splits"], 2 * [attend, "merge_splits"])
    assert_fits(kernels, architecture, spill_limit=FORWARD_SPILL_LIMIT)
    assert_streams_into_tensor_cores(prefill, large_tiles_use(architecture))
    for kernel in split[::2]:
        assert_streams_into_tensor_cores(kernel, ("wgmma", "mma.sync"))


def check_training(kernels, architecture, latent=True, sums=("key_gradients",)):
    forward, backward = kernels[: -2 - len(sums)], kernels[-2 - len(sums) :]
    check_forward(forward, architecture, latent)
    assert [x.name for x in backward] == ["find_deltas", "query_gradients", *sums]
    assert_fits(backward, architecture, spill_limit=BACKWARD_SPILL_LIMIT)
    assert_streams_into_tensor_cores(backward[1], large_tiles_use(architecture))
    for kernel in backward[2:]:
        assert_streams_into_tensor_cores(kernel, ("wgmma", "mma.sync"))


@each_architecture
def test_paged_mla_with_few_heads(architecture):
    check_forward(compile_case(architecture, serve_dense, 16), architecture)


@each_architecture
def test_sparse_mla_over_fp8_pages(architecture):
    check_forward(compile_case(architecture, serve_sparse, 128), architecture)


def test_every_option_at_once_still_fits_beside_the_largest_tiles():
    assert_fits(compile_case(90, serve_with_every_option, 128), 90, spill_limit=BACKWARD_SPILL_LIMIT)


@each_architecture
def test_training_the_expanded_form(architecture):
    check_training(compile_case(architecture, train_expanded, 16), architecture, latent=False)


@pytest.mark.parametrize(
    ("architecture", "shape"), [(89, (8, 2, 256)), (90, (8, 2, 256)), (80, (28, 4, 128))]
)
def test_paged_grouped_queries(architecture, shape):
    check_forward(compile_case(architecture, serve_grouped, *shape), architecture, latent=False)


@pytest.mark.parametrize(("architecture", "case"), [(89, train_compressed), (89, select_by_key_head)])
def test_compressed_and_block_sparse_models(architecture, case):
    assert_fits(compile_case(architecture, case, 64), architecture, spill_limit=BACKWARD_SPILL_LIMIT)


def test_training_grouped_queries():
    check_training(compile_case(90, train_grouped, 32), 90, latent=False)


@pytest.mark.parametrize(("architecture", "deterministic"), [(89, True), (80, False), (90, True)])
def test_training_sparse_mla(architecture, deterministic):
    kernels = compile_case(architecture, train_sparse, 128, deterministic)
    check_training(kernels, architecture, sums=["selected_gradients"] * 2)


def test_training_sparse_mla_takes_one_kernel_on_hopper():
    _deltas, kernel = compile_case(90, train_sparse, 64)[3:]
    assert kernel.name == "sparse_gradients_on_hopper"
    assert_fits([kernel], 90, spill_limit=FORWARD_SPILL_LIMIT)
    assert_streams_into_tensor_cores(kernel, "wgmma")


@each_architecture
def test_indexer(architecture):
    score, select = compile_case(architecture, index, 64)
    assert_fits([score, select], architecture, spill_limit=FORWARD_SPILL_LIMIT)
    assert_streams_into_tensor_cores(score, large_tiles_use(architecture))


@pytest.mark.parametrize("architecture", [80, 90])
def test_indexer_on_fp8_keys(architecture):
    kernels = compile_case(architecture, index, 64, 4096, 7, 512, True)
    assert_fits(kernels, architecture, spill_limit=FORWARD_SPILL_LIMIT)


@pytest.mark.parametrize("architecture", [80, 120])
def test_cache_writes_and_merging(architecture):
    kernels = compile_case(architecture, write_and_merge, 16)
    assert [x.name for x in kernels] == ["_write", "_write", "_merge", "_merge_backward"]
    assert_fits(kernels, architecture, spill_limit=0)
    assert all(x.wide_loads for x in kernels)


def test_a_case_that_launches_nothing_fails():
    with pytest.raises(AssertionError, match="launched no kernel"):
        variants_of(90, meta, 1)


@pytest.mark.parametrize(
    ("case", "kernels"),
    [
        (serve_dense, 3),
        (serve_sparse, 3),
        (serve_grouped, 5),
        (train_expanded, 8),
        (train_sparse, 5),
        (index, 2),
        (write_and_merge, 4),
    ],
)
def test_no_length_or_batch_size_compiles_anything_after_the_first_call(case, kernels):
    warm = variants_of(90, at_sizes, case, 1, 1, 1)
    assert len(warm) == kernels
    for sizes in [(17, 2, 3), (64, 16, 16), (1025, 3, 17), (5000, 1, 2048), (2**18, 300, 2**14)]:
        assert variants_of(90, at_sizes, case, *sizes) == warm
