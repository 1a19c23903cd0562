"""The delta rule and its small ops, compiled ahead of time at real models' shapes."""

import pytest
import torch
from ahead_of_time import (
    ARCHITECTURES,
    assert_fits,
    compile_case,
    in_compiling_process,
    launches_once_warm,
    variants_of,
)
from delta_rule_cases import prefill_bytes, serve, small_ops, train

SPILL_LIMIT = 512  # bytes a thread, in bfloat16 at head width 128
FEW_HEADS = "Kimi Linear, an eighth of its heads"
each_architecture = pytest.mark.parametrize("architecture", ARCHITECTURES)


def assert_on_tensor_cores(kernels, architecture):
    for kernel in kernels:
        assert kernel.wide_loads, kernel
        if kernel.name in ("_decode", "_replay"):
            continue
        wanted = "wgmma" if architecture == 90 and kernel.name in ("_scan", "summarise") else "mma.sync"
        assert any(x.startswith(wanted) and ".bf16" in x for x in kernel.tensor_core_instructions), kernel


@each_architecture
def test_serving_with_split_sequences_and_saved_states(architecture):
    kernels = compile_case(architecture, serve, FEW_HEADS, 8192, 7, torch.bfloat16, True)
    assert [x.name for x in kernels] == [
        "_decode",
        "prepare_per_channel",
        "summarise",
        "chain",
        "_scan",
        "_replay",
    ]
    assert_fits(kernels, architecture, spill_limit=SPILL_LIMIT)
    assert_on_tensor_cores(kernels, architecture)


@pytest.mark.parametrize(
    ("architecture", "model"),
    [(80, "Kimi Linear"), (89, "Qwen3.5"), (90, "Kimi Linear"), (120, "Kimi Linear")],
)
def test_training(architecture, model):
    kernels = compile_case(architecture, train, model)
    prepare = "prepare_per_head" if model == "Qwen3.5" else "prepare_per_channel"
    assert [x.name for x in kernels] == ["_decode", prepare, "_scan", "_scan", "_scan", "_gradients"]
    assert_fits(kernels, architecture, spill_limit=SPILL_LIMIT)
    assert_on_tensor_cores(kernels, architecture)
    assert not any(x.narrow_loads for x in kernels[1:])


@each_architecture
def test_small_ops(architecture):
    kernels = compile_case(architecture, small_ops, "Kimi Linear")
    assert len(kernels) == 7
    assert_fits(kernels, architecture, spill_limit=16)


@pytest.mark.parametrize("case", [serve, train, small_ops])
def test_no_length_or_batch_size_compiles_anything_after_the_first_call(case):
    warm = variants_of(90, case, FEW_HEADS, 1, 1)
    for tokens, sequences in [(17, 2), (64, 16), (1025, 3), (5000, 1), (2**24, 2)]:
        assert variants_of(90, case, FEW_HEADS, tokens, sequences) == warm


def test_bytes_that_a_prefill_moves_for_a_token_and_head():
    per_channel, per_head = (in_compiling_process(90, prefill_bytes, x) for x in ("Kimi Linear", "Qwen3.5"))
    assert per_channel <= 5000
    assert per_head <= 0.4 * per_channel


def test_decoding_is_one_launch():
    assert launches_once_warm(90, serve, "Kimi Linear", 4, 4) == ["_decode"]
