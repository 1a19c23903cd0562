"""The CPU that kernels are compiled for, and the vector width and register tile that follow from it."""

import os

import llvmlite.binding as llvm

TRIPLE = llvm.get_process_triple()
CPU = os.environ.get("NUMBA_CPU_NAME") or llvm.get_host_cpu_name()
_HOST = llvm.get_host_cpu_features().flatten()
_ASKED = os.environ.get("NUMBA_CPU_FEATURES", "" if "NUMBA_CPU_NAME" in os.environ else _HOST)
# Numba's settings can take features away. They cannot add one that this CPU would crash on.
FEATURES = ",".join(
    [*_ASKED.replace(",", " ").split(), *(flag for flag in _HOST.split(",") if flag[:1] == "-")]
)
# Tests set this to compile for a machine that they cannot run: "triple cpu features".
if "HYBRIDATTN_CROSS_TARGET" in os.environ:
    TRIPLE, CPU, FEATURES = os.environ["HYBRIDATTN_CROSS_TARGET"].split()

X86 = TRIPLE.startswith("x86_64")

# LLVM turns a feature off together with any that it builds on.
_BUILT_ON = {
    "avx": ("sse4.2", "sse4.1", "ssse3", "sse3"),
    "avx2": ("avx",),
    "f16c": ("avx",),
    "fma": ("avx",),
    "avx512f": ("avx2", "fma", "f16c"),
    "avx512bw": ("avx512f",),
    "avx512bf16": ("avx512bw",),
}


def has(feature: str) -> bool:
    return f"+{feature}" in FEATURES.split(",") and not _is_turned_off(feature)


def _is_turned_off(feature: str) -> bool:
    last = next((flag for flag in reversed(FEATURES.split(",")) if flag[1:] == feature), "+")
    return last[0] == "-" or any(map(_is_turned_off, _BUILT_ON.get(feature, ())))


# name: (float32 lanes, vector registers, bfloat16 dot products)
_SHAPES = {
    "AVX-512 BF16": (16, 32, True),
    "AVX-512": (16, 32, False),
    "AVX2": (8, 16, False),
    "SSE2": (4, 16, False),
    "NEON": (4, 32, False),
}
if not X86:
    NATIVE = "NEON"
elif has("avx512f"):
    NATIVE = "AVX-512 BF16" if has("avx512bf16") else "AVX-512"
else:
    NATIVE = "AVX2" if has("avx2") else "SSE2"

# Tests set this to run another machine's widths, tiles and bfloat16 path on this one's instructions.
SHAPE = os.environ.get("HYBRIDATTN_EMULATE", NATIVE)
LANES, REGISTERS, BF16_DOT = _SHAPES[SHAPE]
FUSED_MULTIPLY_ADD = not X86 or has("fma")
SMALL_L2 = LANES == 8  # Most CPUs with 256-bit vectors have 512 KB or less, and the others 1 MB or more.

# The widest register tile of a matmul is 6 rows of this many vectors, or this many columns.
PANEL_VECTORS = REGISTERS // 8
PANEL = PANEL_VECTORS * LANES


def describe() -> str:
    """The vector instructions in use, for people."""
    return f"{NATIVE} on {CPU}" + ("" if SHAPE == NATIVE else f", emulating {SHAPE}")


def machine() -> llvm.TargetMachine:
    llvm.initialize_all_targets()
    llvm.initialize_all_asmprinters()
    target = llvm.Target.from_triple(TRIPLE)
    return target.create_target_machine(CPU, FEATURES, opt=3, reloc="static" if X86 else "default", jit=True)
