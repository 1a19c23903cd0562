"""`hybridattn compare`: the same prompt through the stock and the patched model."""

from collections.abc import Iterator
from importlib.util import find_spec
from typing import Any

from hybridattn.cli.isolation import Work, run_isolated
from hybridattn.cli.job import CommandError, Job, OutOfMemory, Progress
from hybridattn.cli.judgement import TOLERANCES, judge
from hybridattn.cli.output import progress_display
from hybridattn.cli.presets import PRESETS

_FIGURES = {"prefill": "prefill_s", "decode": "decode_s", "memory": "peak_bytes"}


def measure(job: Job, patched: bool, progress: Progress) -> Iterator[dict[str, Any]]:
    from hybridattn.cli import measurement  # Only the worker holds PyTorch in memory.

    return measurement.measure(job, patched, progress)


def compare(job: Job, *, work: Work = measure) -> dict[str, Any]:
    if find_spec("transformers") is None:
        raise CommandError("compare needs transformers: pip install 'hybridattn[hf]'")
    stock: dict[str, Any]
    with progress_display() as progress:
        try:
            patched = run_isolated(work, job, True, lambda step: progress(f"patched: {step}"))
        except OutOfMemory as error:
            raise CommandError(f"the patched run is out of memory (it {error}); try fewer --tokens") from None
        try:
            stock = run_isolated(work, job, False, lambda step: progress(f"stock: {step}"))
        except OutOfMemory as error:
            stock = {"out_of_memory": str(error)}
    return summarise(job, stock, patched)


def summarise(job: Job, stock: dict[str, Any], patched: dict[str, Any]) -> dict[str, Any]:
    """The result as `--json` prints it. Without a stock run, `agree`, `logits` and `gain` are None."""
    tolerance = TOLERANCES[patched["setup"]["dtype"]] if job.tolerance is None else job.tolerance
    verdict, gain = dict.fromkeys(("logits", "judged_against", "limits", "agree")), None
    if "logits" in stock:
        verdict = judge(patched["logits"], stock["logits"], stock.get("exact"), tolerance)
        gain = {name: stock[figure] / patched[figure] for name, figure in _FIGURES.items()}
    return {
        "model": job.model,
        "random_weights": job.model in PRESETS,
        **{name: getattr(job, name) for name in ("tokens", "batch", "steps", "device", "allocator")},
        **patched["setup"],  # It has a text's own number of tokens.
        "stock": _figures(stock),
        "patched": _figures(patched),
        "gain": gain,
        "tolerance": tolerance,
        **verdict,
    }


def _figures(run: dict[str, Any]) -> dict[str, Any]:
    return {name: value for name, value in run.items() if name not in ("logits", "exact", "setup")}
