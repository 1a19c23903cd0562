"""What can be shown about a TPU without one: lowering, memory use, and Pallas's model of DMAs."""

import math
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax._src.pallas.mosaic.interpret import interpret_pallas_call as tpu_interpreter
from jax.experimental.pallas import tpu as pltpu
from jax_batches import SCALE, assert_close, normal, reference

from hybridattn.jax import (
    flat_to_paged_cache,
    kernel,
    prefill_write_and_attend,
    prefill_write_and_attend_ragged,
    sparse_mla_attention,
)
from hybridattn.jax.tiling import MAX_READS

Shape = jax.ShapeDtypeStruct
integers = partial(Shape, dtype=jnp.int32)


def deepseek_v32_shapes(call, *, dtype, packing, units, heads=128):
    """8,192 new tokens, a cache of half a million rows, and 256 requests of up to 163,840 tokens."""
    tokens, requests = 8192, 256
    new = [(tokens, heads, 512), (tokens, heads, 64), (tokens, 512), (tokens, 64)]
    arrays = [Shape(shape, dtype) for shape in (*new, (4096, 128 // packing, packing, 640))]
    indices = [(tokens, units), (tokens,), (tokens,)]
    if call is prefill_write_and_attend_ragged:
        indices += [(requests,), (requests + 1,), (requests + 1,), (requests * 1280,)]
    return arrays + [integers(shape) for shape in indices]


@pytest.mark.parametrize(
    ("call", "dtype", "packing", "read_block", "heads"),
    [
        (prefill_write_and_attend_ragged, jnp.bfloat16, 2, 1, 128),
        (prefill_write_and_attend_ragged, jnp.bfloat16, 2, 128, 8),
        (prefill_write_and_attend_ragged, jnp.float32, 2, 16, 3),
        (prefill_write_and_attend, jnp.float32, 1, 128, 128),
    ],
)
def test_lowers_for_tpu_at_deepseek_v32_shapes(call, dtype, packing, read_block, heads):
    step = partial(call, kv_lora_rank=512, page_size=128, sm_scale=SCALE, read_block=read_block)
    shapes = deepseek_v32_shapes(call, dtype=dtype, packing=packing, units=2048 // read_block, heads=heads)
    exported = jax.export.export(jax.jit(step, donate_argnums=4), platforms=["tpu"])(*shapes)
    assert [aval.shape for aval in exported.out_avals] == [(8192, heads, 512), shapes[4].shape]
    assert exported.mlir_module().count("@tpu_custom_call") == 1
    assert "tf.aliasing_output = 1" in exported.mlir_module()


def test_lowers_for_tpu_in_64_bit_mode():
    shapes = Shape((2, 5, 8, 576), jnp.bfloat16), Shape((2, 999, 576), jnp.bfloat16)
    with jax.enable_x64():
        step = jax.jit(partial(sparse_mla_attention, sm_scale=SCALE))
        indices = Shape((2, 5, 300), jnp.int64), Shape((2, 5), jnp.int64)
        assert (
            "@tpu_custom_call" in jax.export.export(step, platforms=["tpu"])(*shapes, *indices).mlir_module()
        )


def kernel_calls(jaxpr):
    for equation in jaxpr.eqns:
        if equation.primitive.name == "pallas_call":
            yield equation
        for inner in jax.extend.core.jaxprs_in_params(equation.params):
            yield from kernel_calls(inner)


@pytest.mark.parametrize(("heads", "units"), [(128, 2048), (8, 2048), (1000, MAX_READS)])
def test_buffers_fit_the_smallest_tpu_memories(heads, units):
    """Lowering does not check this. Pallas keeps two copies of each block, and one of each scratch buffer."""
    shapes = Shape((1, 8192, heads, 576), jnp.float32), Shape((1, 2**17, 576), jnp.float32)
    step = partial(sparse_mla_attention, sm_scale=SCALE, block_units=units)
    (call,) = kernel_calls(
        jax.make_jaxpr(step)(*shapes, integers((1, 8192, units)), integers((1, 8192))).jaxpr
    )
    blocks = len(call.params["grid_mapping"].block_mappings)
    used = {"smem": 0, "vmem": 0}
    for index, ref in enumerate(variable.aval for variable in call.params["jaxpr"].invars):
        space = str(ref.memory_space or "vmem")
        if space in used:
            lanes = -(-ref.shape[-1] // 128) * 128
            used[space] += (
                (2 if index < blocks else 1) * math.prod(ref.shape[:-1]) * lanes * ref.dtype.itemsize
            )
    chip = pltpu.get_tpu_info_for_chip(pltpu.ChipVersion.TPU_V4, 1)
    assert 0 < used["smem"] < 0.75 * chip.smem_capacity_bytes
    assert 0 < used["vmem"] < 0.75 * chip.vmem_capacity_bytes


@pytest.fixture
def on_simulated_tpu():
    """Runs two blocks of queries. Reads outside a buffer raise, and memory starts as NaN."""
    rng = np.random.default_rng(0)
    q, kv = normal(rng, 1, 18, 2, 128), normal(rng, 1, 250, 128)
    indices, positions = np.full((1, 18, 5), -1), np.full((1, 18), 249)
    indices[0, [0, 1, 3, 15, 17]] = [[0, 1, 0, 1, 1], [1, 0, -1, 1, 0], [1, -1, -1, -1, -1], [0] * 5, [1] * 5]
    expected = reference(q, kv, indices, positions, read_block=128, rank=64)
    # Page 2 of the table lies outside the cache, and unit 9 outside the table.
    indices[0, 3, 1:3], positions[0, 3] = (2, 9), 9999
    kv = np.pad(kv, [(0, 0), (0, 6), (0, 0)])
    expected[:, 3] = reference(q[:, 3:4], kv, [[[1]]], [[255]], read_block=128, rank=64)[:, 0]

    def run(dma_execution_mode):
        # One simulated core: with two, the interpreter deadlocks on a host that has a single CPU.
        params = pltpu.InterpretParams(
            detect_races=True, dma_execution_mode=dma_execution_mode, random_seed=0
        )
        out = sparse_mla_attention(
            q,
            flat_to_paged_cache(kv, 128)[0],
            indices,
            positions,
            kv_lora_rank=64,
            read_block=128,
            block_units=1,
            sm_scale=SCALE,
            page_table=np.array([[0, 1, 2]]),
            interpret=params,
        )
        return np.asarray(out), expected, tpu_interpreter.races.races_found

    yield run
    pltpu.reset_tpu_interpret_mode_state()


@pytest.mark.parametrize("dma_execution_mode", ["eager", "on_wait"])
def test_tpu_interpreter_finds_no_race(on_simulated_tpu, dma_execution_mode):
    out, expected, races_found = on_simulated_tpu(dma_execution_mode)
    assert_close(out, expected)
    assert not races_found


def test_tpu_interpreter_would_find_a_missing_wait(on_simulated_tpu, monkeypatch, request):
    monkeypatch.setattr(kernel.KeyReader, "wait", lambda *_: None)
    jax.clear_caches()
    request.addfinalizer(jax.clear_caches)
    assert on_simulated_tpu("eager")[2]
