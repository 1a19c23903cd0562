"""The CPU benchmark: measures the machine's limits, then checks and times the ops beside the installed peers.

    python benchmarks/run.py                      everything: saves results/ and rewrites the docs' tables
    python benchmarks/run.py sweep backward       the shapes that were not tuned on, ranked
    python benchmarks/run.py sweep --match mla    part of it, only printed

Each library runs in a process of its own, with an allocator that keeps freed memory.
"""

import argparse
import importlib.util
import json
import os
import re
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import sweep_tables
from suites import SUITES
from tables import RESULTS, this_machine

LIBRARIES = ["hybridattn", "onnxruntime", "torch", "transformers", "zentorch"]
ENVIRONMENT = {
    "MALLOC_MMAP_MAX_": "0",
    "MALLOC_TRIM_THRESHOLD_": str(1 << 36),
    "ZENDNNL_MATMUL_WEIGHT_CACHE": "0",  # It would reuse an operand whenever an address recurs.
}
# The other scripts of this folder, and the arguments of each of their runs.
SCRIPTS = {
    "whole_models": [""],
    "under_load": [""],
    "model_sweep": [""],
    "interfaces": [""],
    "engine": ["qwen3.5-0.8b chats turn leaks", "kimi-linear-moe chats turn"],
    "serving": ["--json --repeats 1"],
    "context_parallel": ["--json"],
    "models": ["kda-mla gated-deltanet mla dsa kda-dsa --tokens 64 2048 16384 --batch 1 8"],
}
# suite -> the thread counts to run it at, where 0 is PyTorch's default
THREADS = {"headline": [0, 1]}
# suite -> the seconds for which a case is timed, where that is not 0.4
BUDGETS = {"sweep": 0.15, "backward": 0.15}


def tolerance(family, dtype, ours):
    if family == "indexer":  # Rounding may swap the last few of a selection.
        return 1e-3 if ours or dtype == "f32" else 3e-2
    return (1e-5 if dtype == "f32" else 6e-3) * (1 if ours else 10)


def resident_bytes(field):
    return 1024 * int(re.search(rf"{field}:\s+(\d+)", Path("/proc/self/status").read_text())[1])


def first_call(problem, suite):
    """The result, and for the growth suite the memory that the call takes besides."""
    if suite != "growth":
        return problem.run(), {}
    Path("/proc/self/clear_refs").write_text("5")  # Resets the peak.
    before = resident_bytes("VmRSS")
    with ThreadPoolExecutor(1) as thread:  # A new thread has no scratch memory yet.
        result = thread.submit(problem.run).result()
        return result, {"extra_bytes": resident_bytes("VmHWM") - before - result.nbytes}


def measure_ours(suite, family, shape, bandwidth):
    import cases
    import limits

    problem, budget = cases.build(family, **shape), BUDGETS.get(suite, 0.4)
    result, row = first_call(problem, suite)
    row["error"] = problem.error(result)
    if not row["error"] <= (problem.tolerance or tolerance(family, shape.get("dtype", "f32"), True)):
        return row
    del result
    # The limits are taken on both sides of the case, because a shared machine's speed wanders.
    peak = limits.peak_flops(problem.uses_bf16_dot, budget / 7)
    near_memory = 2 * problem.traffic / bandwidth > problem.flops / peak
    bandwidth = limits.bandwidth(budget / 7) if near_memory else bandwidth
    row["seconds"] = limits.median_seconds(problem.run, budget)
    peak = max(peak, limits.peak_flops(problem.uses_bf16_dot, budget / 7))
    bandwidth = max(bandwidth, limits.bandwidth(budget / 7)) if near_memory else bandwidth
    if suite == "training":
        row["over_forward"] = limits.median_ratio(problem.run, problem.forward)
    bounds = {"arithmetic": problem.flops / peak, "memory": problem.traffic / bandwidth}
    if family == "kda_decode":
        bounds["memory"] = limits.pass_seconds(problem.inputs["states"], rewrite=True, budget=budget)
    bound = max(bounds, key=bounds.get)
    row |= {"peak_flops": peak, "bandwidth": bandwidth, "flops": problem.flops}
    return row | {"bound": bound, "limit_seconds": bounds[bound]}


def measure_peer(set_up, family, shape):
    import cases
    import limits
    import torch

    problem = cases.build(family, **shape | {"backward": False})
    problem.run = set_up(**problem.inputs)
    if shape.get("backward"):
        problem = cases.with_backward(problem)
    error = problem.error(problem.run())
    if not error <= tolerance(family, shape.get("dtype", "f32"), False):
        return {"error": error}
    with torch.no_grad():
        return {"error": error, "seconds": limits.median_seconds(problem.run)}


def peers_of(suite, library, family, shape):
    # The only peer that trains needs 11 MB a token, so it meets the short case alone.
    trains = suite == "training" and family == "kda" and shape["tokens"] <= 1024
    if suite == "headline" or (trains and library == "transformers"):
        from peers import PEERS

        for name, (set_up, dtypes) in PEERS[family].items():
            if name.split()[0] == library and shape.get("dtype", "f32") in dtypes:
                yield name, set_up


def run_library(suite, library, threads, pattern):
    """Prints a line of JSON for each measurement."""
    import limits
    import torch

    torch.set_grad_enabled(False)
    if threads:
        torch.set_num_threads(threads)
    bandwidth = limits.bandwidth() if library == "hybridattn" else None
    for name, family, shape in SUITES[suite]:
        row = {"case": name, "family": family, "shape": shape, **this_machine()}
        if not re.search(pattern, f"{name} {shape.get('dtype', 'f32')}"):
            continue
        if library == "hybridattn":
            print(
                json.dumps(row | {"by": library} | measure_ours(suite, family, shape, bandwidth)), flush=True
            )
        for peer, set_up in peers_of(suite, library, family, shape):
            print(json.dumps(row | {"by": peer} | measure_peer(set_up, family, shape)), flush=True)


def show(row):
    variant = f"{row['shape'].get('dtype', 'f32')}{' +backward' * row['shape'].get('backward', False)}"
    text = f"{row['case']:66} {variant:4} {row['threads']}t {row['by']:12}"
    text += f" {1e3 * row['seconds']:9.3f} ms" if "seconds" in row else f" wrong (error {row['error']:.2g})"
    if "bound" in row:
        text += f" {row['limit_seconds'] / row['seconds']:4.0%} of {row['bound']}"
    if "over_forward" in row:
        text += f", {row['over_forward']:.2f}x its forward"
    print(text, flush=True)


def run_suite(suite, pattern, libraries, thread_counts):
    rows = []
    for threads in thread_counts:
        for library in (
            libraries if threads == thread_counts[0] and suite in ("headline", "training") else libraries[:1]
        ):
            command = [
                sys.executable,
                __file__,
                suite,
                f"--match={pattern}",
                f"--child={library}",
                f"--threads={threads}",
            ]
            # Peak memory is only true with the default allocator.
            environment = os.environ | ({} if suite == "growth" else ENVIRONMENT)
            with subprocess.Popen(command, env=environment, stdout=subprocess.PIPE, text=True) as child:
                for line in child.stdout:
                    if line.startswith("{"):
                        rows.append(json.loads(line))
                        show(rows[-1])
            if child.returncode:
                raise SystemExit(f"{library} failed in the {suite} suite")
    ours = [row for row in rows if row["by"] == "hybridattn"]
    if suite in sweep_tables.LEAST_SHARES and (timed := [row for row in ours if "seconds" in row]):
        print(f"\n{sweep_tables.ranking(suite, timed)}\n", flush=True)
    if wrong := [row["case"] for row in ours if "seconds" not in row]:
        raise SystemExit(f"wrong results, so nothing was saved: {'; '.join(wrong)}")
    return rows


def run_script(name, arguments):
    command = [sys.executable, Path(__file__).with_name(f"{name}.py"), *arguments.split()]
    printed = subprocess.run(
        command, env=os.environ | ENVIRONMENT, stdout=subprocess.PIPE, text=True, check=True
    ).stdout
    print(printed)
    if "--json" in arguments:  # The others save their own.
        (RESULTS / f"{name}.json").write_text(printed)


def main():
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("suites", nargs="*", default=[*SUITES, *SCRIPTS], help=", ".join([*SUITES, *SCRIPTS]))
    parser.add_argument("--match", default="", help="a regular expression for case names and dtypes")
    parser.add_argument("--threads", type=int)
    parser.add_argument("--no-peers", action="store_true")
    parser.add_argument("--child", help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.child:
        run_library(options.suites[0], options.child, options.threads, options.match)
        return
    libraries = [
        name for name in LIBRARIES[: 1 if options.no_peers else None] if importlib.util.find_spec(name)
    ]
    complete = not (options.match or options.no_peers or options.threads)
    for suite in options.suites:
        if suite in SCRIPTS:
            for arguments in SCRIPTS[suite]:
                run_script(suite, arguments)
            continue
        thread_counts = [options.threads] if options.threads else THREADS.get(suite, [0])
        rows = run_suite(suite, options.match, libraries, thread_counts)
        if complete:
            (RESULTS / f"{suite}.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    if complete:
        import report

        report.main()


if __name__ == "__main__":
    main()
