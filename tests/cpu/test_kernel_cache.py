"""Kernels are compiled once for a machine, and a cache that is damaged or unwritable is no error."""

import os
import subprocess
import sys

PROGRAM = """
import sys, torch, hybridattn
g = hybridattn.kda_gate(torch.zeros(1, 1, 1), torch.zeros(1), lower_bound=-5)
print(g.item(), "numba" in sys.modules)
"""


def start(cache):
    environment = os.environ | {"NUMBA_CACHE_DIR": str(cache)}
    result = subprocess.run(
        [sys.executable, "-c", PROGRAM], env=environment, capture_output=True, text=True, check=True
    )
    return result.stdout.split(), result.stderr.count("compiling")


COMPILED, LOADED = (["-2.5", "True"], 1), (["-2.5", "False"], 0)


def test_a_later_process_loads_kernels_without_numba_and_repairs_damaged_ones(tmp_path):
    assert start(tmp_path) == COMPILED
    assert start(tmp_path) == LOADED
    for path in tmp_path.rglob("*.o"):
        path.write_bytes(path.read_bytes()[:200])
    assert start(tmp_path) == COMPILED
    assert start(tmp_path) == LOADED


def test_a_cache_that_cannot_be_written(tmp_path):
    (tmp_path / "file").touch()
    assert start(tmp_path / "file" / "folder") == COMPILED
