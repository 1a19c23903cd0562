"""Sizes the team by the cores that the process really gets.

A kernel ends when its last worker does, so one worker without a core stalls all the others for a whole time
slice. Linux counts how long each thread was ready to run but had no core, whether another program or a CPU
quota took it. While threads wait, the team shrinks. Now and then the whole team is tried again.
"""

import math
import os
from contextlib import suppress
from time import monotonic, thread_time

import torch

_WINDOW = 0.04  # seconds between two readings of the wait times
_COST_SHARE = 0.005  # the largest share of time spent on those readings, which are slow with many threads
_TOLERATED = 0.2  # threads that wait for a core, on average
_FIRST_RETRY, _LAST_RETRY = 0.03, 2.0  # seconds until the whole team is tried again; most crowding is brief


def read_waits() -> dict[str, float]:
    """The seconds that each thread of this process has waited for a core."""
    waits = {}
    with suppress(OSError):  # Not every sandbox has these files.
        for thread in os.listdir("/proc/self/task"):
            with suppress(OSError), open(f"/proc/self/task/{thread}/schedstat", "rb", 0) as file:
                waits[thread] = int(file.read().split()[1]) / 1e9
    return waits


class Crowding:
    """Tracks how many workers are worth starting. No result depends on the number."""

    def __init__(self) -> None:
        self.most = math.inf
        self.next_look = 0.0
        self._waits: dict[str, float] = {}
        self._last_look = self._retry_at = -math.inf
        self._patience = 0.0  # how long a smaller team is kept; 0 while the machine seems quiet

    def look(self, now: float, waits: dict[str, float], threads: int) -> None:
        waited = sum(wait - self._waits.get(thread, wait) for thread, wait in waits.items())
        waiting = waited / max(now - self._last_look, _WINDOW)
        self._waits, self._last_look = waits, now
        if now >= self._retry_at and self.most < math.inf:
            self.most = math.inf
        elif waiting > _TOLERATED and self._patience:
            if self.most == math.inf:
                self._retry_at, self._patience = now + self._patience, min(8 * self._patience, _LAST_RETRY)
            self.most = max(min(self.most, threads) - math.ceil(waiting - _TOLERATED), 1)
        elif waiting > _TOLERATED:  # One crowded window may be a program starting up.
            self._patience = _FIRST_RETRY
        elif self.most == math.inf:
            self._patience = 0.0


_crowding = Crowding()


def team_size() -> int:
    threads = torch.get_num_threads()
    if threads > 1 and (now := monotonic()) > _crowding.next_look:
        start = thread_time()
        _crowding.look(now, read_waits(), threads)
        _crowding.next_look = now + max(_WINDOW, (thread_time() - start) / _COST_SHARE)
    return threads if threads < _crowding.most else int(_crowding.most)
