"""Checks and times the Triton kernels on your GPU. It needs the `dev` extra, and no network.

    python benchmarks/gpu.py                  the checks, then the timings
    python benchmarks/gpu.py --full           the whole op suite, not only its bfloat16 tests
    python benchmarks/gpu.py --no-checks --match mla

The checks are the op suite, CUDA graphs on new lengths, 30 runs that agree bit for bit, and patched models.
Each result is compared with float64 before it is timed, beside whichever of fla, FlashMLA and FlashKDA
import. The exit status is 1 if anything of ours is wrong. `--rehearse` runs tiny shapes in Triton's
interpreter, to test this script without a GPU; its times mean nothing.
"""

import argparse
import json
import os
import re
import subprocess
import sys
import time
from importlib.metadata import version
from pathlib import Path

import torch
from gpu_cases import CASES
from report import binding_limit
from rich.console import Console
from rich.table import Table

ROOT = Path(__file__).parent.parent
OURS = "hybridattn"
PEER_SLACK = 10  # A peer whose error is this many times our tolerance computes something else.
REHEARSAL_SIZES = {"batch": 1, "tokens": 3, "heads": 2, "keys": 64, "topk": 8}


def run_checks(full):
    """Returns each check's outcome. Most of their time is compilation, which several processes share."""
    workers = ["-n", str(min(12, len(os.sched_getaffinity(0))))]
    suite = ["tests/ops", "--backend", "triton", "--ignore", "tests/ops/test_scale.py"]
    own = ["attention_on_device", "triton_delta_rule", "wide_latents", "real_widths", "plans"]
    commands = {
        "op suite": [*suite, *workers, *([] if full else ["-k", "bfloat16"])],
        "GPU kernels' own tests": [*(f"tests/gpu/test_{name}.py" for name in own), *workers],
        "CUDA graphs and 30 equal runs": ["tests/gpu/test_under_load.py", "-n", "4"],
        "models and the cache": [
            "tests/hf/test_hf_on_gpu.py",
            "tests/serving/test_cache_on_gpu.py",
            *workers,
        ],
    }
    if full:  # Each of these tests takes 8 GB.
        commands["large offsets"] = ["tests/ops/test_scale.py", "--backend", "triton", "-n", "2"]
    outcomes = {}
    for name, arguments in commands.items():
        status = subprocess.run([sys.executable, "-m", "pytest", "-q", "--tb=short", *arguments], cwd=ROOT)
        outcomes[name] = "passed" if status.returncode == 0 else "FAILED"
    return outcomes


def seconds(run, graphed=False):
    """The median time of a call, with a cold L2 cache."""
    if os.environ["TRITON_INTERPRET"] == "1":
        start = time.perf_counter()
        run()
        return time.perf_counter() - start
    from triton.testing import do_bench

    if graphed:
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph):
            run()
        run = graph.replay
    return do_bench(run, return_mode="median") / 1e3


def measure_limits(device, dtype, side):
    """What PyTorch's own matrix product and copy reach on this card."""
    left, right = torch.randn(2, side, side, dtype=dtype, device=device)
    source, target = torch.ones(2, 4 * side, side, device=device)
    return {
        "flops": 2 * side**3 / seconds(lambda: left @ right),
        "bandwidth": 2 * source.nbytes / seconds(lambda: target.copy_(source)),
    }


def measure(problem, library):
    """One library's error and time, or why it has none."""
    try:
        run = problem.run if library == OURS else problem.peers[library]()
        error = problem.error(run())
        if not error <= problem.tolerance * (1 if library == OURS else PEER_SLACK):
            return {"error": error, "failure": f"wrong result, error {error:.2g}"}
        return {"error": error, "seconds": seconds(run, problem.graphed)}
    except ModuleNotFoundError as missing:
        return {"failure": "not installed", "detail": str(missing)}
    except Exception as failure:  # Peers refuse most cards and shapes, each in its own way.
        return {"failure": type(failure).__name__, "detail": str(failure)}


def case_name(build, shape):
    sizes = [key if value is True else f"{key}={value}" for key, value in shape.items() if value is not False]
    return " ".join([build.__name__, *sizes])


def time_cases(cases, device, dtype, report, output, compile_peers):
    """Ours all run first, so that a peer that crashes the GPU's context takes none of our figures with it."""
    for ours in (True, False):
        for name, (build, shape) in cases.items():
            print("timing" if ours else "timing the peers of", name, file=sys.stderr)
            torch.manual_seed(0)
            with device:  # Left before timing, because it slows every PyTorch call.
                problem = build(dtype, **shape)
            row = report["cases"].setdefault(
                name, {"flops": problem.flops, "bytes": problem.traffic, "runs": {}}
            )
            for library in [OURS] if ours else problem.peers:
                with torch.compiler.set_stance("default" if compile_peers else "force_eager"):
                    row["runs"][library] = measure(problem, library)
                output.write_text(json.dumps(report, indent=1))


def table_of(report):
    limits = report["limits"]
    reached = f"matmul {limits['flops'] / 1e12:.0f} TFLOP/s, copy {limits['bandwidth'] / 1e9:.0f} GB/s"
    table = Table(
        "Case",
        "ms",
        "Error",
        "Of the limit",
        "Peers: ms (their time over ours)",
        title=f"{report['device']}: {reached}",
        caption="; ".join(f"{name}: {outcome}" for name, outcome in report["checks"].items()),
    )
    for name, row in report["cases"].items():
        runs = dict(row["runs"])
        ours = runs.pop(OURS, {"failure": "interrupted"})
        if "failure" in ours:
            table.add_row(name, f"FAILED: {ours['failure']}")
            continue
        bound, least = binding_limit(row, limits)
        peers = [
            f"{peer}: {run['failure']}"
            if "failure" in run
            else f"{peer}: {run['seconds'] * 1e3:.3f} ({run['seconds'] / ours['seconds']:.2f}x)"
            for peer, run in runs.items()
        ]
        share = f"{least / ours['seconds']:.0%} of {bound}"
        table.add_row(name, f"{ours['seconds'] * 1e3:.3f}", f"{ours['error']:.1e}", share, "\n".join(peers))
    return table


def parse_arguments():
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--match", type=re.compile, default="", help="time only the cases whose names match")
    parser.add_argument("--full", action="store_true", help="run the op suite in every dtype")
    parser.add_argument("--no-checks", action="store_true", help="only time")
    parser.add_argument("--rehearse", action="store_true", help="tiny shapes in the interpreter, no checks")
    parser.add_argument("--output", type=Path, help="for the raw results; by default in benchmarks/results/")
    options = parser.parse_args()
    if not options.rehearse and not torch.cuda.is_available():
        parser.error("PyTorch sees no CUDA GPU")
    options.cases = {}
    for build, shape in CASES:
        if options.match.search(case_name(build, shape)):
            if options.rehearse:
                shape = {
                    key: min(x, REHEARSAL_SIZES[key]) if key in REHEARSAL_SIZES else x
                    for key, x in shape.items()
                }
            options.cases[case_name(build, shape)] = build, shape
    if not options.cases:
        parser.error(f"no case matches {options.match.pattern!r}")
    return options


def main():
    options = parse_arguments()
    os.environ["FLA_FLASH_KDA"] = "0"  # Otherwise fla hands its work to FlashKDA.
    os.environ["TRITON_INTERPRET"] = "1" if options.rehearse else "0"
    checks = {} if options.rehearse or options.no_checks else run_checks(options.full)
    dtype = torch.float16 if options.rehearse else torch.bfloat16
    device = torch.device("cpu" if options.rehearse else "cuda")
    report = {
        "device": "Rehearsal in the interpreter" if options.rehearse else torch.cuda.get_device_name(),
        "versions": {package: version(package) for package in ("hybridattn", "torch", "triton")},
        "checks": checks,
        "limits": measure_limits(device, dtype, 64 if options.rehearse else 8192),
        "cases": {},
    }
    name = re.sub(r"\W+", "-", report["device"]).lower()
    is_whole = len(options.cases) == len(CASES) and not options.rehearse  # The docs show only whole runs.
    output = (
        options.output or ROOT / "benchmarks" / "results" / f"{'gpu' if is_whole else 'partial'}-{name}.json"
    )
    output.parent.mkdir(parents=True, exist_ok=True)
    try:
        time_cases(options.cases, device, dtype, report, output, compile_peers=not options.rehearse)
    finally:
        Console(markup=False).print(table_of(report), f"Raw results: {output}")
    failed = [row for row in report["cases"].values() if "failure" in row["runs"][OURS]]
    return 1 if failed or "FAILED" in checks.values() else 0


if __name__ == "__main__":
    sys.exit(main())
