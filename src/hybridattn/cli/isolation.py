"""Runs work in a child process, to measure its peak memory alone and to survive its running out."""

import ctypes
import multiprocessing
import os
import re
import signal
from collections.abc import Callable, Iterator
from contextlib import suppress
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any

from hybridattn.cli.job import CommandError, Job, OutOfMemory, Progress

_M_TRIM_THRESHOLD, _M_MMAP_MAX = -1, -4  # From glibc's malloc.h.
_PR_SET_PDEATHSIG = 1  # From Linux's prctl.h.
_WATCH_SECONDS = 0.05
_OUT_OF_MEMORY = re.compile("MemoryError|out of memory|allocate memory|bad_alloc", re.IGNORECASE)

# It yields results, each more complete than the one before.
Work = Callable[[Job, bool, Progress], Iterator[dict[str, Any]]]


def memory_bytes(process: int | str, field: str) -> int:
    """A field of a process's status. Unlike `getrusage`, its peak leaves out the parent's."""
    return _read_kilobytes(f"/proc/{process}/status", field)


def keep_freed_memory() -> None:
    """The fair allocator: glibc returns nothing to the system, so reused memory takes no page faults."""
    mallopt = ctypes.CDLL(None).mallopt
    mallopt(_M_MMAP_MAX, 0)
    mallopt(_M_TRIM_THRESHOLD, -1)


def run_isolated(work: Work, job: Job, patched: bool, progress: Progress) -> dict[str, Any]:
    """Runs `work(job, patched, progress)`, and returns the last result that it yields before it ends.

    Raises `OutOfMemory` if memory runs out before any result, and another `CommandError` if the work fails.
    """
    result: dict[str, Any] = {}
    try:
        for message in _messages(work, job, patched):
            if isinstance(message, dict):
                result = message
            else:
                progress(message)
    except OutOfMemory as error:
        if not result:
            raise
        progress(f"left out the last step, which {error}")
    return result


def _messages(work: Work, job: Job, patched: bool) -> Iterator[str | dict[str, Any]]:
    # Stopping just short of all free memory keeps the machine from swapping.
    free = 0.95 * _read_kilobytes("/proc/meminfo", "MemAvailable")
    limit = free if job.max_memory_gb is None else job.max_memory_gb * 1e9
    context = multiprocessing.get_context("spawn")
    ours, theirs = context.Pipe(duplex=False)
    process = context.Process(target=_serve, args=(theirs, os.getpid(), work, job, patched))
    process.start()
    theirs.close()
    try:
        while True:
            if memory_bytes(process.pid or 0, "RssAnon") > limit:
                raise OutOfMemory(f"needs more than {limit / 1e9:.1f} GB")
            if ours.poll(_WATCH_SECONDS):
                message = ours.recv()
                if isinstance(message, CommandError):
                    raise message
                if message is None:
                    return
                yield message
    except EOFError:
        process.join()
        if process.exitcode == -signal.SIGKILL:
            raise OutOfMemory("was killed by the system") from None
        raise CommandError(f"the {_side(patched)} run crashed with exit code {process.exitcode}") from None
    finally:
        process.kill()
        process.join()
        ours.close()


def _serve(pipe: Connection, parent: int, work: Work, job: Job, patched: bool) -> None:
    # However the command ends, even by SIGKILL, the system ends this process too.
    ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, ctypes.c_ulong(signal.SIGKILL))
    if os.getppid() != parent:  # It has ended already.
        return
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # The parent handles it, and ends this process.
    os.dup2(2, 1)  # Standard output is for the results alone.
    with suppress(OSError):  # If memory runs out, the system should pick this process.
        Path("/proc/self/oom_score_adj").write_text("1000")
    if job.allocator == "fair":
        keep_freed_memory()
    try:
        for result in work(job, patched, pipe.send):
            pipe.send(result)
        pipe.send(None)
    except CommandError as error:
        pipe.send(error)
    except Exception as error:
        text = f"{type(error).__name__}: {error}"
        if _OUT_OF_MEMORY.search(text):
            pipe.send(OutOfMemory("was refused an allocation"))
        else:
            pipe.send(CommandError(f"the {_side(patched)} run failed with {text}"))


def _side(patched: bool) -> str:
    return "patched" if patched else "stock"


def _read_kilobytes(path: str, field: str) -> int:
    found = re.search(rf"^{field}:\s+(\d+) kB", Path(path).read_text(), re.MULTILINE)
    return 1024 * int(found[1]) if found else 0  # A process that has exited lists no memory.
