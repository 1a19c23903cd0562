"""One kernel source for AVX-512, AVX2 and NEON: assembled for each, and run in each one's shape."""

import os
import platform
import re
import subprocess
import sys
from pathlib import Path

import pytest

OPS = Path(__file__).parents[1] / "ops"
ATTENTION, KDA = "hybridattn.ops.attention.cpu.forward:forward", "hybridattn.ops.kda.cpu.forward:forward"
LINEAR = "hybridattn.ops.linear.cpu.forward:forward"
ASSEMBLE = """
import sys
from hybridattn.backends.cpu import compiler, target
for name in sys.argv[1:]:
    print(target.machine().emit_assembly(compiler.lower(name)))
"""
# What a kernel may call: OpenMP and the C library. Anything else might be missing when it is loaded.
RUNTIME = {
    "GOMP_barrier",
    "omp_get_num_threads",
    "omp_get_thread_num",
    "exp",
    "expf",
    "log",
    "logf",
    "memcpy",
    "memset",
}


def run(environment, *arguments):
    result = subprocess.run(
        [sys.executable, *arguments], env=os.environ | environment, capture_output=True, text=True
    )
    assert result.returncode == 0, result.stdout[-3000:] + result.stderr[-3000:]
    return result.stdout


@pytest.mark.parametrize(
    ("target", "instructions"),
    [
        ("aarch64-unknown-linux-gnu neoverse-n1 +neon", [r"fmla\s+v\d+\.4s", r"fcvtl\s"]),
        (
            "x86_64-unknown-linux-gnu znver4 +avx512f,+avx512bf16,+f16c",
            [r"vdpbf16ps.*zmm", r"vfmadd231ps.*zmm"],
        ),
    ],
)
def test_kernels_assemble_to_the_targets_vector_instructions(target, instructions):
    assembly = run({"HYBRIDATTN_CROSS_TARGET": target}, "-c", ASSEMBLE, ATTENTION, KDA, LINEAR)
    for instruction in instructions:
        assert re.search(instruction, assembly)
    called = set(re.findall(r"(?:\tbl\t|callq\s+|movabsq\s+\$|:abs_g0_nc:)([A-Za-z_]\w*)", assembly))
    assert "GOMP_barrier" in called
    assert {name for name in called if not name.startswith("_ZN")} <= RUNTIME


AVX2 = {"NUMBA_CPU_NAME": "haswell", "NUMBA_CPU_FEATURES": "+avx,+avx2,+fma,+f16c"}
SHAPES = {
    "AVX2": AVX2,
    "SSE2": {"NUMBA_CPU_NAME": "x86-64", "NUMBA_CPU_FEATURES": "+sse2"},
    "AVX-512": {"HYBRIDATTN_EMULATE": "AVX-512"},
    "AVX-512 BF16": {"HYBRIDATTN_EMULATE": "AVX-512 BF16"},
    "NEON": {"HYBRIDATTN_EMULATE": "NEON"},
}


@pytest.mark.parametrize("shape", SHAPES)
def test_the_op_suite_passes_in_another_machines_shape(shape):
    from hybridattn.backends.cpu.target import NATIVE

    if shape == NATIVE:
        pytest.skip("the suite itself runs in this shape")
    if "NUMBA_CPU_NAME" in SHAPES[shape] and platform.machine() != "x86_64":
        pytest.skip("needs an x86 CPU")
    names = ["*_precision.py", "test_attention_forward.py"]
    if shape != "AVX-512":  # It differs from "AVX-512 BF16" only in the products of bfloat16 numbers.
        names += ["*_forward.py", "test_delta_rule.py", "test_index_topk.py", "test_write_cache.py"]
    if shape in ("AVX2", "AVX-512 BF16"):
        names += ["*_gradients.py", "test_invariance.py", "test_attention_semantics.py"]
    files = sorted({str(path) for name in names for path in OPS.glob(name)})
    files.append(str(Path(__file__).with_name("test_number_formats.py")))
    assert " passed" in run(
        SHAPES[shape], "-m", "pytest", "-qx", "-p", "no:cacheprovider", "--backend=cpu", *files
    )
