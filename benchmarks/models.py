"""Stock against patched transformers models: `hybridattn compare` over many presets and sizes.

    python benchmarks/models.py                          # every preset at its own prompt length
    python benchmarks/models.py kda-mla:2048 dsa:4096    # PRESET:TOKENS or PRESET:TOKENSxBATCH
    python benchmarks/models.py mla dsa --tokens 64 2048 --batch 1 8
    python benchmarks/models.py dsa:32768 --no-stock

Each run has a process of its own.
"""

import argparse
import json
import sys
from pathlib import Path

from rich import box
from rich.console import Console
from rich.table import Table

from hybridattn.backends.cpu.target import describe
from hybridattn.cli import comparison
from hybridattn.cli.isolation import run_isolated
from hybridattn.cli.job import CommandError, Job, OutOfMemory
from hybridattn.cli.judgement import TOLERANCES
from hybridattn.cli.output import format_error
from hybridattn.cli.presets import PRESETS

RESULTS = Path(__file__).parent / "results" / "models.json"
CASE_FIELDS = ("model", "tokens", "batch", "dtype", "device", "allocator", "threads")


def run_case(job, with_stock):
    patched = run_isolated(comparison.measure, job, True, lambda _: None)
    stock = {"skipped": True}
    if with_stock:
        try:
            stock = run_isolated(comparison.measure, job, False, lambda _: None)
        except OutOfMemory as error:
            stock = {"out_of_memory": str(error)}
    result = comparison.summarise(job, stock, patched)
    return result | {"machine": describe() if job.device == "cpu" else result["hardware"]}


def jobs_of(options):
    for case in options.cases:
        preset, _, size = case.partition(":")
        tokens, _, batch = size.partition("x")
        if preset not in PRESETS or not all(part.isdecimal() for part in (tokens, batch) if part):
            sys.exit(f"{case} is not PRESET[:TOKENS[xBATCH]] with a preset of {', '.join(PRESETS)}")
        shared = {name: getattr(options, name) for name in ("steps", "dtype", "device", "allocator")}
        for length in [int(tokens)] if tokens else options.tokens or [PRESETS[preset].tokens]:
            for count in [int(batch)] if batch else options.batch:
                yield Job(preset, length, count, **shared, max_memory_gb=options.max_memory)


def save(result, path):
    """Replaces an earlier result of the same case and keeps the others, so that runs add up."""
    earlier = json.loads(path.read_text()) if path.exists() else []
    kept = [row for row in earlier if any(row[field] != result[field] for field in CASE_FIELDS)]
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(json.dumps([*kept, result], indent=1) + "\n")


def show(results):
    speed = Table("Case", "Prefill s", "Decode ms", "Peak GB", "Logit error", box=box.SIMPLE_HEAD)
    speed.title = "Stock / patched"
    for result in results:
        case = f"{result['model']} {result['batch']} x {result['tokens']} {result['dtype']}"
        stock, patched = result["stock"], result["patched"]
        cells = [
            f"{unit * stock[name]:.4g} / {unit * patched[name]:.4g} = {stock[name] / patched[name]:.2f}x"
            if name in stock
            else f"{'skipped' if 'skipped' in stock else 'out of memory'} / {unit * patched[name]:.4g}"
            for name, unit in (("prefill_s", 1), ("decode_s", 1e3), ("peak_bytes", 1e-9))
        ]
        errors = [format_error(phase["relative_error"]) for phase in (result["logits"] or {}).values()]
        speed.add_row(case, *cells, " / ".join(errors) + " DISAGREE" * (result["agree"] is False))
    Console(width=140).print(speed)


def main():
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("cases", nargs="*", default=list(PRESETS), metavar="PRESET[:TOKENS[xBATCH]]")
    parser.add_argument("--tokens", type=int, nargs="+", help="for cases that name no length")
    parser.add_argument("--batch", type=int, nargs="+", default=[1], help="for cases that name no batch")
    parser.add_argument("--steps", type=int, default=Job.steps, help="decode steps")
    parser.add_argument("--dtype", choices=TOLERANCES, help="default: bfloat16 where it is fast")
    parser.add_argument("--device", default=Job.device)
    parser.add_argument("--allocator", choices=["fair", "default"], default=Job.allocator)
    parser.add_argument("--max-memory", type=float, metavar="GB", help="default: what is free")
    parser.add_argument("--no-stock", action="store_true", help="run the patched model only")
    parser.add_argument("--output", type=Path, default=RESULTS)
    options = parser.parse_args()
    results, failed = [], False
    for job in list(jobs_of(options)):
        print(f"{job.model}, {job.batch} x {job.tokens} tokens", file=sys.stderr)
        try:
            results.append(run_case(job, not options.no_stock))
        except CommandError as error:
            print(f"  no result: {error}", file=sys.stderr)
            failed = True
        else:
            save(results[-1], options.output)
    show(results)
    return int(failed or any(result["agree"] is False for result in results))


if __name__ == "__main__":
    sys.exit(main())
