"""Work for `run_isolated` that goes wrong in one way each. It imports no PyTorch, so it starts quickly."""

import ctypes
import os
import signal
import time

import numpy as np

from hybridattn.cli.isolation import memory_bytes

LOGITS = np.linspace(-1, 1, 24, dtype=np.float32).reshape(1, 3, 8)
SETUP = {"dtype": "float32", "hardware": "CPU", "threads": 1, "parameters": 1, "layers": []}


def made_up_run(logits=LOGITS):
    figures = {"prefill_s": 1.0, "decode_s": 0.1, "peak_bytes": memory_bytes("self", "VmHWM")}
    return {**figures, "logits": {"prefill": LOGITS, "decode": logits}, "setup": SETUP}


def stock_is_killed(job, patched, progress):
    if not patched:
        os.kill(os.getpid(), signal.SIGKILL)
    yield made_up_run()


def stock_is_refused_memory(job, patched, progress):
    if not patched:
        np.empty(2**60, np.uint8)
    yield made_up_run()


def stock_outgrows_the_limit(job, patched, progress):
    if not patched:
        _held = np.ones(300_000_000, np.uint8)
        time.sleep(60)
    yield made_up_run()


def decode_is_wrong(job, patched, progress):
    print("A library's chatter.")
    yield made_up_run(LOGITS * (1.01 if patched else 1))


def decode_is_nan(job, patched, progress):
    yield made_up_run(LOGITS * (np.nan if patched else 1))


def stock_runs_out_after_a_result(job, patched, progress):
    yield made_up_run()
    if not patched:
        os.kill(os.getpid(), signal.SIGKILL)


def sleeps(job, patched, progress):
    progress(os.getpid())
    time.sleep(60)


def crashes(job, patched, progress):
    os._exit(3)


def raises(job, patched, progress):
    raise KeyError("two\nlines")


def frees_a_large_block(job, patched, progress):
    size, libc = 100_000_000, ctypes.CDLL(None)
    libc.malloc.restype = ctypes.c_void_p
    before = memory_bytes("self", "RssAnon")
    block = ctypes.c_void_p(libc.malloc(size))
    ctypes.memset(block, 1, size)
    libc.free(block)
    yield {"kept": (memory_bytes("self", "RssAnon") - before) / size, "peak": memory_bytes("self", "VmHWM")}
