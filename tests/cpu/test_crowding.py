"""The size of the team, on a simulated clock and scheduler."""

import threading
from collections import Counter

import pytest
import torch

from hybridattn.backends.cpu import crowding


@pytest.fixture
def sizes(monkeypatch):
    """The team's size at each 10 ms, where a process of `threads` threads gets `cores` cores."""
    clock = {"now": 100.0, "waited": 0.0}
    monkeypatch.setattr(crowding, "_crowding", crowding.Crowding())
    monkeypatch.setattr(crowding, "monotonic", lambda: clock["now"])
    monkeypatch.setattr(crowding, "thread_time", lambda: 0.0)
    monkeypatch.setattr(crowding, "read_waits", lambda: {"1": clock["waited"]})

    def run(threads, cores, seconds):
        monkeypatch.setattr(torch, "get_num_threads", lambda: threads)
        found = []
        for _ in range(round(100 * seconds)):
            found.append(crowding.team_size())
            clock["now"] += 0.01
            clock["waited"] += 0.01 * max(found[-1] - cores, 0)
        return found

    return run


@pytest.mark.parametrize(("threads", "cores", "best"), [(2, 1.5, 1), (2, 0.5, 1), (16, 12.1, 12), (64, 2, 2)])
def test_the_team_shrinks_to_its_cores_and_grows_when_they_return(sizes, threads, cores, best):
    assert Counter(sizes(threads, cores, 20))[best] > 0.95 * 2000
    assert sizes(threads, threads, 2.2)[-1] == threads


def test_a_quiet_machine_and_a_short_burst_keep_the_whole_team(sizes):
    assert {*sizes(8, 7.9, 1), *sizes(8, 4, 0.01), *sizes(8, 8, 1)} == {8}


def test_threads_that_start_or_end_are_no_sign_of_crowding():
    state = crowding.Crowding()
    for turn in range(5):
        state.look(0.05 * turn, {"main": 3.0, f"helper {turn}": 9.0 * turn}, threads=4)
    assert state.most >= 4


def test_the_waits_are_those_of_this_process():
    with open("/proc/thread-self/schedstat") as file:
        before = int(file.read().split()[1]) / 1e9
    assert before <= crowding.read_waits()[str(threading.get_native_id())] < before + 60
