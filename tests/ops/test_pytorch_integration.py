"""The ops as PyTorch sees them: autograd, the compiler, the profiler, and modes that users turn on."""

import shutil
from functools import partial

import pytest
import torch
from op_cases import (
    ALL_OPS,
    ATTENTION_MAKERS,
    DIFFERENTIABLE,
    outcome,
    sample,
    selected_inputs,
    two_source_inputs,
)
from support import (
    WRITTEN,
    Ops,
    assert_close,
    assert_same_bits,
    copy_of,
    differentiable,
    fp8_rows,
    gradients,
    lay_out,
    map_tensors,
    tensors_in,
    widen,
)
from torch.fx.experimental import _config as shape_config
from torch.utils._python_dispatch import TorchDispatchMode

import hybridattn


@pytest.fixture
def compiled():
    """Compiles a public op into one graph, with nothing left over from other tests."""

    def compile_op(ops, name, *, backend="aot_eager", dynamic=False):
        op, chosen = getattr(hybridattn, name), ops.backend
        return torch.compile(
            lambda **inputs: op(**inputs, backend=chosen), fullgraph=True, backend=backend, dynamic=dynamic
        )

    # Otherwise sizes that happen to be equal in the first call are taken to be equal in all.
    with shape_config.patch(use_duck_shape=False):
        yield compile_op
    torch.compiler.reset()


def check_compiled(ops, name, compiled_op, inputs):
    expected, copies = outcome(ops, name, inputs), copy_of(inputs)
    assert_same_bits((compiled_op(**copies), copies.get(WRITTEN.get(name))), expected)
    if name in DIFFERENTIABLE:
        seeds = [torch.randn_like(result) for result in expected]
        found, wanted = (gradients(op, inputs, seeds) for op in (compiled_op, getattr(ops, name)))
        assert_close(found.values(), wanted.values())


@pytest.mark.parametrize("name", ALL_OPS)
def test_one_compiled_graph_equals_eager_at_any_length(native_kernels, compiled, name):
    op = compiled(native_kernels, name, dynamic=True)
    check_compiled(native_kernels, name, op, sample(name, [37, 11, 9, 5, 7], cached=41))
    with torch.compiler.set_stance("fail_on_recompile"):
        check_compiled(native_kernels, name, op, sample(name, [1, 127, 3, 2, 1, 1], cached=70))


@pytest.mark.parametrize(
    ("name", "make"),
    [("sparse_mla", partial(two_source_inputs, sparse=True)), ("attention", selected_inputs)],
)
def test_one_graph_serves_a_second_source_or_selecting_key_heads(native_kernels, compiled, name, make):
    op = compiled(native_kernels, name, dynamic=True)
    check_compiled(native_kernels, name, op, make([37, 11, 9], [78, 52, 50]))
    with torch.compiler.set_stance("fail_on_recompile"):
        check_compiled(native_kernels, name, op, make([1, 27, 3, 2], [171, 97, 73, 72]))


@pytest.mark.parametrize("name", ["kda", "sparse_mla", "kda_update"])
def test_compiled_with_static_shapes(kernels, compiled, name):
    check_compiled(kernels, name, compiled(kernels, name), sample(name, [1, 3]))


@pytest.mark.skipif(shutil.which("c++") is None, reason="Inductor needs a C++ compiler for CPU tensors")
def test_inductor_writes_pools_in_place(native_kernels, compiled):
    op = compiled(native_kernels, "kda_update", backend="inductor")
    check_compiled(native_kernels, "kda_update", op, sample("kda_update", [1, 3]))


def test_compiled_ops_write_and_read_fp8_rows(native_kernels, compiled):
    write = {**sample("write_cache"), "cache": torch.zeros(4, 4, 36, dtype=torch.uint8)}
    check_compiled(native_kernels, "write_cache", compiled(native_kernels, "write_cache"), write)
    kv, layout = lay_out([fp8_rows(20, 32, 16)[0]], 8)
    inputs = {**sample("mla", (1, 2)), **layout, "kv": kv}
    assert_same_bits(compiled(native_kernels, "mla")(**inputs), native_kernels.mla(**inputs))


def test_compiled_ops_still_refuse_bad_indices(cpu_kernels, compiled):
    inputs = sample("kda_update")
    inputs["slots"][2], before = 9, inputs["states"].clone()
    with pytest.raises(ValueError, match="slots"):
        compiled(cpu_kernels, "kda_update")(**inputs)
    assert_same_bits(inputs["states"], before)


class RecordCalls(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.calls = []

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        if op.namespace == "hybridattn":
            self.calls.append((op, copy_of(args)))
        return op(*args, **(kwargs or {}))


@pytest.mark.parametrize("name", ALL_OPS)
def test_registrations_pass_opcheck(native_kernels, name):
    inputs = map_tensors(torch.nan_to_num, sample(name, [2, 3]))
    with RecordCalls() as recorder:
        if name in DIFFERENTIABLE:
            sum(
                x.sum() for x in tensors_in(getattr(native_kernels, name)(**differentiable(inputs)))
            ).backward()
        else:
            getattr(native_kernels, name)(**inputs)
    (forward, args), *backward = recorder.calls
    torch.library.opcheck(forward, differentiable(args) if name in DIFFERENTIABLE else args)
    assert bool(backward) == (name in DIFFERENTIABLE)
    for op, args in backward:
        torch.library.opcheck(op, args)


@pytest.mark.parametrize("name", ALL_OPS)
def test_the_profiler_sees_the_kernel(kernels, name):
    inputs = sample(name, (1, 2))
    with torch.autograd.profiler.profile() as profile:
        getattr(kernels, name)(**inputs)
    kernel = "attend" if name in ATTENTION_MAKERS else name.removesuffix("_summary")
    assert f"hybridattn::{kernel}" in {event.name for event in profile.function_events}


@pytest.mark.parametrize("name", ALL_OPS)
def test_the_default_back_end_follows_the_device(native_kernels, name):
    inputs = sample(name)
    with RecordCalls() as recorder:
        getattr(hybridattn, name)(**inputs)
    assert [args[-1] for _, args in recorder.calls] == [native_kernels.backend]


@pytest.mark.parametrize("name", ALL_OPS)
def test_float64_inputs_select_the_reference(name):
    inputs = widen(sample(name))
    results = outcome(hybridattn, name, inputs)
    assert_same_bits(results, outcome(Ops("reference"), name, inputs))
    assert {result.dtype for result in results} == {torch.int32 if name == "index_topk" else torch.float64}


@pytest.mark.parametrize("name", ALL_OPS)
def test_meta_tensors_give_shapes_and_dtypes(name):
    inputs = sample(name, dtype=torch.bfloat16)
    results = outcome(hybridattn, name, map_tensors(lambda x: x.to("meta"), inputs))
    assert [(x.shape, x.dtype) for x in results] == [
        (x.shape, x.dtype) for x in outcome(Ops("reference"), name, inputs)
    ]


@pytest.mark.parametrize("name", ALL_OPS)
def test_autocast_inference_mode_and_the_default_dtype_change_nothing(ops, name):
    inputs = sample(name, [1, 3])
    expected = outcome(ops, name, inputs)
    try:
        torch.set_default_dtype(torch.bfloat16)
        with torch.inference_mode(), torch.autocast(ops.device, torch.float16):
            assert_same_bits(outcome(ops, name, copy_of(inputs)), expected)
    finally:
        torch.set_default_dtype(torch.float32)


@pytest.mark.parametrize("name", DIFFERENTIABLE)
def test_a_plain_sum_has_the_right_gradient(kernels, name):
    # Its gradient arrives as one number, expanded with stride 0.
    inputs = sample(name, (1, 3))
    seeds = [torch.ones(()).expand_as(result) for result in outcome(kernels, name, inputs)]
    found = gradients(getattr(kernels, name), inputs, seeds)
    assert_close(found.values(), gradients(getattr(hybridattn, name), widen(inputs), seeds).values(), 1e-4)


@pytest.mark.parametrize("name", DIFFERENTIABLE)
def test_a_batch_without_tokens_gives_every_input_a_gradient(ops, name):
    # A process whose shard is empty must still take part in the others' gradient reductions.
    inputs = differentiable(sample(name, (2, 0)))
    tensors_in(getattr(ops, name)(**inputs))[0].sum().backward()
    assert all(x.grad is not None and not x.grad.any() for x in tensors_in(inputs) if x.requires_grad)


@pytest.mark.parametrize("name", DIFFERENTIABLE)
def test_a_second_derivative_raises(kernels, name):
    inputs = differentiable(sample(name, (1, 2)))
    first = tensors_in(inputs)[0]
    loss = tensors_in(getattr(kernels, name)(**inputs))[0].sum()
    (gradient,) = torch.autograd.grad(loss, first, create_graph=True)
    with pytest.raises(RuntimeError, match="second derivative"):
        (gradient.sum() + first.sum()).backward()


@pytest.mark.parametrize("name", DIFFERENTIABLE)
def test_the_reference_has_the_gradients_of_finite_differences(name):
    inputs = map_tensors(torch.nan_to_num, widen(sample(name, [1, 3])))
    leaves, structure = torch.utils._pytree.tree_flatten(differentiable(inputs))

    def op(*values):
        results = getattr(hybridattn, name)(**structure.unflatten(values))
        return tuple(tensors_in(results))

    assert torch.autograd.gradcheck(op, leaves, fast_mode=True)


@pytest.mark.parametrize("name", WRITTEN)
def test_backward_through_a_write_raises(kernels, name):
    inputs = sample(name, (1, 2))
    expected = outcome(kernels, name, inputs)
    source = inputs["rows"] if name == "write_cache" else tensors_in(inputs)[0]
    source.requires_grad_()
    results = tensors_in((getattr(kernels, name)(**inputs), inputs[WRITTEN[name]]))
    assert_same_bits(results, expected)
    with pytest.raises(RuntimeError, match=name):
        (results[0].sum() + source.sum()).backward()


@pytest.mark.parametrize("name", WRITTEN)
def test_autograd_notices_that_a_saved_tensor_was_written(ops, name):
    inputs = sample(name, (1, 2))
    loss = (inputs[WRITTEN[name]] * torch.ones((), requires_grad=True)).sum()
    getattr(ops, name)(**inputs)
    with pytest.raises(RuntimeError, match="inplace"):
        loss.backward()


def test_selection_works_on_inputs_that_require_gradients(ops):
    inputs = sample("index_topk")
    assert_same_bits(ops.index_topk(**differentiable(inputs)), ops.index_topk(**inputs))
