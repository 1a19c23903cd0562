"""A decode step of a whole model, stock and patched, while other programs keep some of the cores busy.

python benchmarks/under_load.py
systemd-run --user --scope -p CPUQuota=100% python benchmarks/under_load.py --busy 0    under a quota
"""

import argparse
import json
import subprocess
import sys
from contextlib import ExitStack, contextmanager

import report
import torch
import transformers
from whole_models import Case, build_model, check, run

import hybridattn
from hybridattn.backends.cpu.target import describe
from hybridattn.cli.isolation import keep_freed_memory

SECONDS = 2.5  # for each measurement. It is a mean, because a median would hide the stalls.


@contextmanager
def busy_programs(count):
    with ExitStack() as running:
        for _ in range(count):
            program = running.enter_context(subprocess.Popen([sys.executable, "-c", "while True: pass"]))
            running.callback(program.kill)
        yield


def step_seconds(model):
    cache, times = run(model, 1, 1, run(model, 1, 64)[1], calls=3)[1], []
    while sum(times) < SECONDS:
        times.append(1 / run(model, 1, 1, cache)[0])
    return sum(times) / len(times)


@torch.no_grad()
def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("presets", nargs="*", default=["qwen3.5-0.8b", "kimi-linear-moe"])
    parser.add_argument("--busy", type=int, nargs="+", default=[0, 1, 2, 4], help="programs that only spin")
    options = parser.parse_args()
    keep_freed_memory()
    transformers.logging.set_verbosity_error()
    rows = []
    for preset in options.presets:
        model = build_model(preset)
        check(model, Case(preset, preset))
        for count in options.busy:
            with busy_programs(count):
                times = {"stock": step_seconds(model), "patched": step_seconds(hybridattn.patch(model))}
            hybridattn.unpatch(model)
            machine = {"machine": describe(), "threads": torch.get_num_threads()}
            rows.append({"preset": preset, "busy": count, **machine, **times})
    if len(sys.argv) == 1:
        (report.RESULTS / "under_load.json").write_text(json.dumps(rows, indent=1) + "\n")
        report.rewrite_pages()
    print(report.under_load(rows))


if __name__ == "__main__":
    main()
