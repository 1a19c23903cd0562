"""The headline cases in this checkout against another, to show what a change cost or gained.

    git worktree add ../before HEAD~5
    python benchmarks/paired.py ../before [--match mla]

Each checkout runs its own library and cases in a process of its own. They take short turns, so both meet the
same load on the host. The exit status is 1 if a case is more than 3% slower here.
"""

import argparse
import json
import os
import re
import statistics
import subprocess
import sys
import time
from pathlib import Path

from run import ENVIRONMENT

SLOWER = 1.03
TURN_SECONDS = 0.15
SPIN_SECONDS = 0.03  # After its turn, a process's idle threads keep their cores for a moment.

# It answers each line with one of JSON, and runs in the other checkout too, so it uses little of it.
WORKER = f"""
import json, statistics, sys, time, torch, cases, suites
torch.set_grad_enabled(False)
print(json.dumps(suites.HEADLINE), flush=True)
for line in sys.stdin:
    if case := json.loads(line):
        problem = cases.build(case[1], **case[2])
        problem.run()
    times = []
    while sum(times) < {TURN_SECONDS}:
        start = time.perf_counter()
        problem.run()
        times.append(time.perf_counter() - start)
    print(statistics.median(times), flush=True)
"""


class Checkout:
    def __init__(self, root):
        self.root = root.resolve()
        paths = {"PYTHONPATH": os.pathsep.join(str(self.root / folder) for folder in ("src", "benchmarks"))}
        self.process = subprocess.Popen(
            [sys.executable, "-P", "-c", WORKER],
            env=os.environ | ENVIRONMENT | paths,
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            text=True,
        )
        self.cases = self._answer()

    def _answer(self):
        return json.loads(self.process.stdout.readline() or sys.exit(f"the run in {self.root} failed"))

    def turn(self, new_case=None):
        """The median seconds of a call of the current case."""
        time.sleep(SPIN_SECONDS)
        print(json.dumps(new_case), file=self.process.stdin, flush=True)
        return self._answer()


def paired_times(here, other, case, rounds):
    """(seconds here, seconds there) for each round. Who goes first alternates."""
    here.turn(case), other.turn(case)
    return [
        (here.turn(), other.turn()) if index % 2 else (other.turn(), here.turn())[::-1]
        for index in range(rounds)
    ]


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("other", type=Path, help="the root of the other checkout")
    parser.add_argument("--match", default="", help="a regular expression for case names and dtypes")
    parser.add_argument("--rounds", type=int, default=16)
    options = parser.parse_args()
    here, other, slower = Checkout(Path(__file__).parents[1]), Checkout(options.other), False
    print(f"{'Case':64} {'Here ms':>9} {'Other ms':>9}  Time here over there (middle half of the rounds)")
    for case in here.cases:
        name = f"{case[0]} {case[2]['dtype']}"
        if case not in other.cases or not re.search(options.match, name):
            continue
        times = paired_times(here, other, case, max(options.rounds, 2))
        low, ratio, high = statistics.quantiles([ours / theirs for ours, theirs in times], method="inclusive")
        ours, theirs = (1e3 * statistics.median(side) for side in zip(*times))
        verdict = f"{ratio:.3f} ({low:.3f} to {high:.3f}){'  SLOWER' * (ratio > SLOWER)}"
        print(f"{name:64} {ours:9.3f} {theirs:9.3f}  {verdict}", flush=True)
        slower |= ratio > SLOWER
    return int(slower)


if __name__ == "__main__":
    sys.exit(main())
