"""Checks and times the Triton kernels on your GPU, in stages. It needs the `dev` extra, and no network.

    python benchmarks/gpu.py                      every stage, in at most 45 minutes
    python benchmarks/gpu.py speed --match mla    part of one stage, saved apart from whole runs

    gradients  the delta rule's gradients and its other tests
    suite      CUDA graphs, 30 equal runs, patched models, the serving cache and the op suite
    speed      each op beside whichever of fla, FlashKDA, FlashQLA and FlashMLA import
    models     whole patched models beside stock ones
    tiles      the neighbours of each kernel's tile sizes
    offsets    tensors past 2^31 numbers. Each test takes 8 GB, so this stage runs only if you name it

A stage stops when its minutes are over, and the same command goes on from there. Nothing is timed before its
result is checked. The exit status is 1 if anything of ours is wrong. `--rehearse` runs tiny shapes in
Triton's interpreter, to test this script without a GPU; its times mean nothing.
"""

import argparse
import json
import os
import re
import subprocess
import sys
import time
from collections import Counter
from importlib.metadata import version
from importlib.util import find_spec
from pathlib import Path

import gpu_checks
import gpu_timing
import report
import torch
from gpu_cases import CASES, case_name
from gpu_timing import OURS, compile_side_by_side, measure, problem_of
from rich.console import Console
from rich.markdown import Markdown

MINUTES = {"gradients": 6, "suite": 9, "speed": 9, "models": 9, "tiles": 9, "offsets": 9}
REHEARSAL_SIZES = {"batch": 1, "tokens": 3, "heads": 2, "key_heads": 1, "keys": 64, "topk": 8}
REHEARSAL_TESTS = {"gradients": "raw_gates_autograd", "suite": "test_write_cache and float16"}


class Run:
    """The results for one card and one commit, saved after every measurement."""

    def __init__(self, options):
        self.options, self.deadline = options, 0.0
        device = "Rehearsal in the interpreter" if options.rehearse else torch.cuda.get_device_name()
        # The docs show only whole runs.
        kind = "partial" if options.match.pattern or options.rehearse else "gpu"
        self.path = options.output or report.RESULTS / f"{kind}-{'-'.join(device.lower().split())}.json"
        self.log = self.path.with_suffix(".tests")
        self.saved = json.loads(self.path.read_text()) if self.path.exists() else {}
        if options.fresh or self.saved.get("commit") != options.commit:
            self.log.unlink(missing_ok=True)
            versions = {package: version(package) for package in ("torch", "triton")}
            self.saved = {"device": device, "commit": options.commit, "versions": versions}
            self.saved |= {"stages": {}, "tests": {}, "cases": {}, "models": {}, "tiles": {}}

    def save(self):
        self.path.write_text(json.dumps(self.saved, indent=1) + "\n")

    def while_in_time(self, items):
        for item in items:
            if time.monotonic() > self.deadline:
                raise TimeoutError
            yield item
            self.save()

    def cases(self):
        chosen = [case for case in CASES if self.options.match.search(case_name(*case))]
        if self.options.rehearse:
            chosen = [(build, _shrunk(shape)) for build, shape in chosen]
        return {case_name(*case): case for case in chosen}


def _shrunk(shape):
    return {key: min(x, REHEARSAL_SIZES[key]) if key in REHEARSAL_SIZES else x for key, x in shape.items()}


def check(run, stage):
    workers = min(gpu_timing.count_workers(), 2 if stage == "offsets" else 64)
    match = run.options.match.pattern or (REHEARSAL_TESTS.get(stage, "") if run.options.rehearse else "")
    status = gpu_checks.run_tests(stage, run.log, workers, run.deadline, match)
    run.saved["tests"] = counts = Counter(gpu_checks.outcomes_in(run.log).values())
    if status is None and not counts["failed"]:
        raise TimeoutError
    return status == 0


def _is_settled(outcome):
    return "seconds" in outcome or outcome.get("failure") == "not installed"


def time_ops(run):
    rows = run.saved["cases"]
    left = {
        name: case
        for name, case in run.cases().items()
        if name not in rows or not all(map(_is_settled, rows[name]["runs"].values()))
    }
    compile_side_by_side(gpu_timing.compile_case, list(left.values()), run.deadline)
    run.saved.setdefault("limits", gpu_timing.measure_limits())
    # Ours all run first, so that a peer that crashes the GPU's context takes none of our figures with it.
    for ours in (True, False):
        for name, case in run.while_in_time(left.items()):
            print("timing" if ours else "timing the peers of", name, file=sys.stderr)
            problem = problem_of(*case)
            untimed = {library: {"failure": "not run"} for library in (OURS, *problem.peers)}
            row = rows.setdefault(name, {"flops": problem.flops, "bytes": problem.traffic, "runs": untimed})
            for library in [OURS] if ours else problem.peers:
                if not _is_settled(row["runs"][library]):
                    row["runs"][library] = measure(problem, library)
    return all("seconds" in row["runs"][OURS] for row in rows.values())


def time_models(run):
    import gpu_models

    chosen = [model for model in gpu_models.MODELS if run.options.match.search(model[0])]
    if run.options.rehearse:
        chosen = [("mla", 1, REHEARSAL_SIZES["tokens"])]
    rows, run.saved["with_fla"] = run.saved["models"], find_spec("fla") is not None
    left = {name: model for model in chosen if (name := "{} {} x {:,}".format(*model)) not in rows}
    compile_side_by_side(gpu_models.measure_model, list(left.values()), run.deadline)
    for name, model in run.while_in_time(left.items()):
        print("timing", name, file=sys.stderr)
        rows[name] = gpu_models.measure_model(*model)
    return not any("failure" in row[OURS] for row in rows.values())


def try_tiles(run):
    import gpu_tiles

    for name, case in run.while_in_time(run.cases().items()):
        if name not in run.saved["tiles"]:
            print("trying other tiles for", name, file=sys.stderr)
            problem = problem_of(*case)
            changes = gpu_tiles.changes_of(problem)
            compile_side_by_side(gpu_tiles.compile_change, [(*case, x) for x in changes], run.deadline)
            run.saved["tiles"][name] = {"unchanged": measure(problem)} | {
                "{} {} to {}".format(*change): gpu_tiles.measure_change(problem, change)
                for change in run.while_in_time(changes)
            }
    return all("seconds" in tried["unchanged"] for tried in run.saved["tiles"].values())


def run_stage(run, stage):
    run.deadline = time.monotonic() + 60 * (run.options.minutes or MINUTES[stage])
    timed = {"speed": time_ops, "models": time_models, "tiles": try_tiles}
    try:
        is_right = timed[stage](run) if stage in timed else check(run, stage)
    except TimeoutError:
        return "unfinished"
    return "passed" if is_right else "FAILED"


def parse_arguments():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("stages", nargs="*", default=list(MINUTES)[:-1])
    parser.add_argument("--match", type=re.compile, default="", help="only the cases or tests with this name")
    parser.add_argument("--minutes", type=float, help="for each stage, in place of its own")
    parser.add_argument("--fresh", action="store_true", help="forget what was saved for this commit")
    parser.add_argument("--commit", help="the name of this code, by default from git")
    parser.add_argument("--rehearse", action="store_true", help="tiny shapes in the interpreter")
    parser.add_argument("--output", type=Path, help="for the raw results; by default in benchmarks/results/")
    options = parser.parse_args()
    if unknown := set(options.stages) - set(MINUTES):
        parser.error(f"no stage is called {', '.join(unknown)}")
    if not options.rehearse and not torch.cuda.is_available():
        parser.error("PyTorch sees no CUDA GPU")
    if "speed" in options.stages and not any(options.match.search(case_name(*case)) for case in CASES):
        parser.error(f"no case matches {options.match.pattern!r}")
    describe = ["git", "-C", report.ROOT, "rev-parse", "--short", "HEAD"]
    options.commit = options.commit or subprocess.check_output(describe, text=True).strip()
    return options


def main():
    options = parse_arguments()
    os.environ["FLA_FLASH_KDA"] = os.environ["FLA_FLASH_QLA"] = "0"  # Otherwise fla hands its work to them.
    os.environ["TRITON_INTERPRET"] = "1" if options.rehearse else "0"
    run = Run(options)
    try:
        for stage in options.stages:
            run.saved["stages"][stage] = run_stage(run, stage)
    finally:
        run.save()
        Console().print(Markdown(report.gpu_run(run.saved, with_tiles=True)))
        print(f"Raw results: {run.path}")
    return int("FAILED" in run.saved["stages"].values())


if __name__ == "__main__":
    sys.exit(main())
