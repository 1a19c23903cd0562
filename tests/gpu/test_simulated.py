"""A few tests on compiled kernels, in the simulator; and that the simulator finds the faults it claims to."""

import os
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
from simulator.launch import run_launch
from simulator.program import Program

TESTS = Path(__file__).parents[1]


def assert_one_test_passes(*options, **variables):
    command = [sys.executable, "-m", "pytest", "-q", "-p", "no:cacheprovider", *options]
    environment = os.environ | {"CUDA_VISIBLE_DEVICES": "", **variables}
    result = subprocess.run(command, env=environment, capture_output=True, text=True)
    report = result.stdout[-3000:] + result.stderr[-3000:]
    assert result.returncode == 0, report
    assert result.stdout.splitlines()[-1].startswith("1 passed"), report


@pytest.mark.parametrize(
    ("architecture", "file", "keywords"),
    [
        (90, "ops/test_kda_gradients.py", "kimi_linear_head and bfloat16"),
        (90, "gpu/test_wide_latents.py", "test_dense and rope and not 300"),
        (80, "ops/test_kda_forward.py", "any_width and 33"),
    ],
)
def test_compiled_kernels(architecture, file, keywords):
    options = ["-p", "simulator", f"--architecture={architecture}", "--backend=triton", "-k", keywords]
    assert_one_test_passes(*options, TESTS / file)


@pytest.mark.parametrize(
    "more", ["def test_other(): assert False", "import atexit, os; atexit.register(os._exit, 139)"]
)
def test_a_failure_or_a_crash_beside_the_test_that_passed_is_noticed(tmp_path, more):
    file = tmp_path / "test_mixed.py"
    file.write_text(f"def test_one(): pass\n{more}")
    with pytest.raises(AssertionError, match="1 passed"):
        assert_one_test_passes(file, PYTEST_DISABLE_PLUGIN_AUTOLOAD="1")


def reverse_through_shared_memory(out, barrier):
    ptx = f"""
    .entry reverse(.param .u64 reverse_param_0) {{
        mad.lo.s32 %r1, %tid.x, 4, global_smem;
        st.shared.b32 [%r1], %tid.x;
        {barrier}
        xor.b32 %r2, %r1, 252;
        ld.shared.b32 %r3, [%r2];
        ld.param.b64 %rd1, [reverse_param_0];
        mad.wide.u32 %rd2, %tid.x, 4, %rd1;
        st.global.b32 [%rd2], %r3;
        ret;
    }}"""
    run_launch(Program(ptx), SimpleNamespace(num_warps=2, shared=256), [out.data_ptr()], {"out": out}, 1)
    return out.tolist()


def test_the_simulator_finds_races_and_stray_stores():
    out = torch.zeros(64, dtype=torch.int32)
    assert reverse_through_shared_memory(out, "bar.sync 0;") == list(range(63, -1, -1))
    with pytest.raises(AssertionError, match="may not have written"):
        reverse_through_shared_memory(out, "")
    with pytest.raises(AssertionError, match="outside every tensor"):
        reverse_through_shared_memory(out[:63].clone(), "bar.sync 0;")
