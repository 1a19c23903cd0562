"""Kernels are compiled once for a machine and a release, whatever state the process and its disk are in."""

import os
import platform
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

import hybridattn

PROGRAM = """
import sys, torch, hybridattn
g = hybridattn.kda_gate(torch.zeros(1, 1, 1), torch.zeros(1), lower_bound=-5)
print(g.item(), "numba" in sys.modules)
"""
COMPILED, LOADED = (["-2.5", "True"], 1), (["-2.5", "False"], 0)


def run(program, **environment):
    environment = {name: str(x) for name, x in (os.environ | environment).items() if x is not None}
    result = subprocess.run([sys.executable, "-c", program], env=environment, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr[-3000:]
    return result


def start(cache, prelude="", **environment):
    result = run(prelude + PROGRAM, NUMBA_CACHE_DIR=cache, **environment)
    return result.stdout.split(), result.stderr.count("compiling")


def test_a_later_process_loads_kernels_without_numba_and_repairs_damaged_ones(tmp_path):
    assert start(tmp_path) == COMPILED
    assert start(tmp_path) == LOADED
    for path in tmp_path.rglob("*.o"):
        path.write_bytes(path.read_bytes()[:200])
    assert start(tmp_path) == COMPILED
    assert start(tmp_path) == LOADED


def test_only_the_kernel_that_is_called_is_compiled_and_logging_can_silence_that(tmp_path):
    prelude = "import logging; logging.getLogger('hybridattn').setLevel(logging.ERROR)"
    assert start(tmp_path, prelude) == (COMPILED[0], 0)
    compiled = {path.name.split(".")[2] for path in tmp_path.rglob("*.o")}
    assert compiled == {"cpu", "gate"}  # the bridge, and the op


def test_a_cache_that_cannot_be_written(tmp_path):
    (tmp_path / "file").touch()
    assert start(tmp_path / "file" / "folder") == COMPILED


def test_a_full_disk_leaves_no_partial_file(tmp_path):
    prelude = "import resource, sys; sys.dont_write_bytecode = True\n"
    prelude += "resource.setrlimit(resource.RLIMIT_FSIZE, (500, 500))"
    assert start(tmp_path, prelude) == COMPILED
    assert not [path for path in tmp_path.rglob("*") if path.is_file()]


def test_a_user_without_a_home_folder():
    prelude = "import pwd; pwd.getpwuid = {}.__getitem__"
    assert start(None, prelude, HOME=None, XDG_CACHE_HOME=None) == COMPILED


def test_kernels_compile_with_numbas_jit_disabled(tmp_path):
    assert start(tmp_path, NUMBA_DISABLE_JIT=1) == COMPILED


INTERRUPT = """
import signal, sys, time, threading, torch, hybridattn

class Interrupter:
    def find_spec(self, name, *_):
        if name == "numba.core.cpu":
            sys.meta_path.remove(self)
            signal.pthread_kill(threading.main_thread().ident, signal.SIGINT)
            time.sleep(0.5)

signal.signal(signal.SIGINT, signal.default_int_handler)
sys.meta_path.insert(0, Interrupter())
try:
    hybridattn.kda_gate(torch.zeros(1, 1, 1), torch.zeros(1))
    sys.exit("the call was not interrupted")
except KeyboardInterrupt:
    pass
"""


def test_an_interrupt_during_the_first_compilation_can_be_followed_by_a_call(tmp_path):
    assert start(tmp_path, INTERRUPT) == COMPILED


@pytest.mark.skipif(platform.machine() != "x86_64", reason="needs an x86 CPU")
@pytest.mark.parametrize(
    ("appended", "shape"),
    [
        ("", "AVX-512 BF16"),
        ("-avx512f", "AVX2"),
        ("-avx512bw", "AVX-512"),
        ("-fma", "AVX2"),
        ("-avx", "SSE2"),
    ],
)
def test_a_feature_that_is_turned_off_takes_those_built_on_it_along(appended, shape):
    target = f"x86_64-unknown-linux-gnu znver4 +avx,+avx2,+fma,+f16c,+avx512f,+avx512bf16,{appended}"
    program = "from hybridattn.backends.cpu import target; print(target.NATIVE)"
    assert run(program, HYBRIDATTN_CROSS_TARGET=target).stdout.strip() == shape


FINGERPRINT = """
import importlib.metadata, os
from hybridattn.backends.cpu import fingerprint
if "OTHER_NUMBA" in os.environ:
    fingerprint.version = lambda name: "0" if name == "numba" else importlib.metadata.version(name)
print(fingerprint.fingerprint("hybridattn.ops.cache_write.cpu_kernel"))
"""


@pytest.mark.parametrize("zipped", [False, True])
def test_the_key_changes_with_all_that_a_kernel_is_made_from(tmp_path, zipped):
    package = tmp_path / "source" / "hybridattn"
    shutil.copytree(Path(hybridattn.__file__).parent, package, ignore=shutil.ignore_patterns("__pycache__"))

    def key(**environment):
        path = shutil.make_archive(tmp_path / "all", "zip", package.parent) if zipped else package.parent
        return run(FINGERPRINT, PYTHONPATH=path, **environment).stdout

    def edit(name):
        (package / name).write_text((package / name).read_text() + "\nEDITED = True\n")

    keys = [key(OTHER_NUMBA=1), key()]
    for name in ("ops/rows/fp8.py", "backends/cpu/target.py"):
        edit(name)
        keys.append(key())
    assert len(set(keys)) == len(keys)
    edit("hf/api.py")
    assert key() == keys[-1]
