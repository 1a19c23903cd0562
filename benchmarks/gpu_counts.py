"""Counts what the kernels of each GPU benchmark case do. It needs the `dev` extra, and no GPU.

    python benchmarks/gpu_counts.py                             every case
    python benchmarks/gpu_counts.py --match mla --launches      some cases, with each launch and argument

Each case runs at its full size, compiled for an H100. A sample of each launch's blocks runs in the simulator,
and their counts are scaled up. Counts are not timings: docs/gpu.md says what they leave out.
"""

import argparse
import json
import os
import re
import sys
from collections import Counter
from pathlib import Path
from unittest.mock import patch

import torch
from gpu_cases import CASES, case_name
from gpu_timing import OURS
from report import binding_limit
from tables import RESULTS, figure, ms, table
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from hybridattn.ops.common.dispatch import Operator

sys.path.append(str(Path(__file__).parents[1] / "tests"))
from simulator.launch import simulated

ARCHITECTURE = 90
MULTIPROCESSORS = 132
ISSUE_RATE = MULTIPROCESSORS * 4 * 1.98e9  # Each has four schedulers, which issue once a clock.
SAVED_RUN = RESULTS / "gpu-nvidia-h100-80gb-hbm3.json"


class PyTorchTraffic(TorchDispatchMode):
    """Adds up the bytes that PyTorch's own kernels move between ours: copies, casts, fills and sums."""

    def __init__(self):
        super().__init__()
        self.moved = Counter()

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        if op.namespace == "hybridattn":
            with self:
                return op._op_dk(torch._C.DispatchKey.CompositeExplicitAutograd, *args, **(kwargs or {}))
        result, name = op(*args, **(kwargs or {})), op.overloadpacket.__name__
        if "empty" in name:  # Sampled launches write nothing, so later ones would branch on leftovers.
            result.untyped_storage().fill_(0)
        elif not op.is_view and name != "_unsafe_view":
            ignores_first = name in ("copy_", "zero_", "fill_") or re.search("^new_|_like$", name)
            tensors = tree_leaves([args[1:] if ignores_first else args, result])
            self.moved[name] += sum(x.nbytes for x in tensors if isinstance(x, torch.Tensor))
        return result


def count_case(build, shape):
    """The case's useful work, the `Counts` of its launches once it is warm, and PyTorch's bytes by kernel."""
    torch.manual_seed(0)
    with simulated(ARCHITECTURE, sampled=True) as launches, patch.object(Operator, "_check", lambda *_: None):
        problem = _built_quickly(build, shape)
        with patch("simulator.launch.run_launch", lambda *_: None):  # A first call launches every kernel.
            problem.run()
        launches.clear()
        with PyTorchTraffic() as pytorch:
            problem.run()
    return {"flops": problem.flops, "bytes": problem.traffic}, launches, +pytorch.moved


def _built_quickly(build, shape):
    """The CPU's kernels do the set-up that Triton's would, and no reference is computed."""
    call_op, run_op = Operator.__call__, Operator._run

    def call(op, backend, record):
        return call_op(op, "skipped" if backend == "reference" else backend.replace("triton", "cpu"), record)

    def run(op, backend, record, tensors):
        return op._allocate(record) if backend == "skipped" else run_op(op, backend, record, tensors)

    with patch.object(Operator, "__call__", call), patch.object(Operator, "_run", run):
        return build(torch.bfloat16, **shape)


def predicted(launch, limits):
    """What binds a launch, and its seconds. Multiprocessors that get no block with work are left idle."""
    occupied = min(1, (launch.writing_blocks or launch.blocks) / MULTIPROCESSORS)
    bounds = {
        "bytes": launch.uncached_bytes / limits["bandwidth"],
        "tensor": launch.tensor_flops / limits["flops"] / occupied,
        "issue": launch.instructions / ISSUE_RATE / occupied,
    }
    return max(bounds.items(), key=lambda bound: bound[1])


def _figures(launches, limits, pytorch_bytes=0):
    """The cells that a case and a single launch share. The blocks are those of the longest launch."""
    bounds = Counter(bytes=pytorch_bytes / limits["bandwidth"])
    for launch in launches:
        bounds.update(dict([predicted(launch, limits)]))
    return [
        f"{max(launches, key=lambda launch: predicted(launch, limits)[1]).writing_blocks:,.0f}",
        figure((pytorch_bytes + sum(launch.moved_bytes for launch in launches)) / 1e6),
        figure((pytorch_bytes + sum(launch.uncached_bytes for launch in launches)) / 1e6),
        figure(sum(launch.tensor_flops for launch in launches) / 1e9),
        figure(sum(launch.instructions for launch in launches) / 1e6),
        f"{ms(bounds.total())} ({max(bounds, key=bounds.get)})",
    ]


_SHARED_COLUMNS = "Working blocks | MB moved | MB uncached | Tensor GFLOP | M instructions | Predicted ms"


def case_row(name, useful, launches, pytorch, saved):
    measured = saved["cases"].get(name, {"runs": {}})["runs"].get(OURS, {}).get("seconds")
    return [
        f"`{name}`",
        figure(useful["bytes"] / 1e6),
        figure(useful["flops"] / 1e9),
        ms(binding_limit(useful, saved["limits"])[1]),
        *_figures(launches, saved["limits"], pytorch.total()),
        ms(measured) if measured else "",
    ]


def _largest(counts):
    return ", ".join(
        f"{name} {figure(count / 1e6)}"
        for name, count in counts.most_common(8)
        if count > counts.total() / 100
    )


def launch_table(launches, pytorch, limits):
    rows = [
        [
            f"`{launch.kernel}`",
            f"{launch.simulated_blocks:,} of {launch.blocks:,}",
            *_figures([launch], limits),
            *map(_largest, (launch.read, launch.written, launch.opcodes)),
        ]
        for launch in launches
    ]
    header = f"Kernel | Blocks simulated | {_SHARED_COLUMNS} | MB read | MB written | M of each instruction"
    return table(header, rows) + (f"\n\nPyTorch's own kernels, MB: {_largest(pytorch)}" if pytorch else "")


def main():
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--match", type=re.compile, default="", help="count only the cases whose names match")
    parser.add_argument("--launches", action="store_true", help="print a table of each case's launches too")
    parser.add_argument("--run", type=Path, default=SAVED_RUN, help="an H100's timings, saved by gpu.py")
    options = parser.parse_args()
    cases = {case_name(*case): case for case in CASES if options.match.search(case_name(*case))}
    if not cases:
        parser.error(f"no case matches {options.match.pattern!r}")
    os.environ["TRITON_INTERPRET"] = "0"
    saved, rows = json.loads(options.run.read_text()), []
    for name, case in cases.items():
        print("counting", name, file=sys.stderr, flush=True)
        useful, launches, pytorch = count_case(*case)
        rows.append(case_row(name, useful, launches, pytorch, saved))
        if options.launches:
            print(f"`{name}`\n\n{launch_table(launches, pytorch, saved['limits'])}\n", flush=True)
    print(table(f"Case | Least MB | Useful GFLOP | Floor ms | {_SHARED_COLUMNS} | Measured ms", rows))
    print("\nCounts are of this checkout, and scaled up from a sample of blocks.")
    print(f"Limits and measured times are from {saved['device']}, commit {saved['commit']}.")


if __name__ == "__main__":
    main()
