"""Derivatives and compiled graphs of the delta rule with a `RawGate` and `BetaLogits`."""

import pytest
import torch
from op_cases import sample, with_raw_gates
from support import assert_close, assert_same_bits, differentiable, gradients, kda_inputs, ops_called, widen

import hybridattn


@pytest.mark.interpret(dtype=[torch.float32], per_head=[False])
@pytest.mark.parametrize(
    ("per_head", "lower_bound", "limit"), [(False, None, 1), (False, -5, 2), (True, None, 2)]
)
def test_gradients(kernels, dtype, per_head, lower_bound, limit):
    inputs = kda_inputs([1, 20], heads=1, group=2, dtype=dtype, per_head=per_head, state=True)
    found = kernels.check_gradients("kda", with_raw_gates(inputs, lower_bound=lower_bound, limit=limit))
    assert {"g", "g[1]", "g[2]", "beta"} <= found.keys()


def test_one_call_stores_no_log_decay(kernels):
    inputs = differentiable(with_raw_gates(sample("kda")))
    called = ops_called(lambda: kernels.kda(**inputs))
    assert {name for name in called if "hybridattn::" in name or "sigmoid" in name} == {"hybridattn::kda"}


def test_one_compiled_graph_equals_eager(native_kernels):
    inputs, backend = with_raw_gates(sample("kda"), lower_bound=-5.0), native_kernels.backend
    compiled = torch.compile(
        lambda **inputs: hybridattn.kda(**inputs, backend=backend), fullgraph=True, backend="aot_eager"
    )
    expected = native_kernels.kda(**inputs)
    seeds = [torch.randn_like(result) for result in expected]
    assert_same_bits(compiled(**inputs), expected)
    assert_close(*(gradients(op, inputs, seeds).values() for op in (compiled, native_kernels.kda)))
    torch.compiler.reset()


def test_function_transforms_reach_the_gates_parameters(cpu_kernels):
    inputs = with_raw_gates(sample("kda"))

    def loss(a_log, inputs=inputs):
        return hybridattn.kda(**{**inputs, "g": inputs["g"]._replace(a_log=a_log)})[0].square().sum()

    a_log = inputs["g"].a_log
    expected = torch.func.grad(loss)(a_log.double(), widen(inputs))
    assert_close((torch.func.grad(loss)(a_log), torch.func.jacfwd(loss)(a_log)), [expected] * 2, 1e-4)
