"""`hybridattn compare`: the same prompt through the stock and the patched model."""

from importlib.util import find_spec
from typing import Any

import numpy as np
from rich import box
from rich.table import Table

from hybridattn.cli.isolation import Work, run_isolated
from hybridattn.cli.job import CommandError, Job, OutOfMemory, Progress
from hybridattn.cli.output import console, finite, format_error, progress_display
from hybridattn.cli.presets import PRESETS

# Both runs round at every layer, and a near tie may send a token to another expert or key.
TOLERANCES = {"float32": 1e-3, "float16": 1e-2, "bfloat16": 5e-2}
_FIGURES = ("prefill_s", "decode_s", "peak_bytes")


def measure(job: Job, patched: bool, progress: Progress) -> dict[str, Any]:
    from hybridattn.cli import measurement  # Only the worker holds PyTorch in memory.

    return measurement.measure(job, patched, progress)


def compare(job: Job, *, tolerance: float | None = None, work: Work = measure) -> dict[str, Any]:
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
    return summarise(job, stock, patched, tolerance)


def summarise(
    job: Job, stock: dict[str, Any], patched: dict[str, Any], tolerance: float | None
) -> dict[str, Any]:
    """The result as `--json` prints it. Without a stock run, `agree`, `logits` and `gain` are None."""
    tolerance = TOLERANCES[patched["setup"]["dtype"]] if tolerance is None else tolerance
    agree = logits = gain = None
    if "logits" in stock:
        logits = {
            phase: _agreement(ours, stock["logits"][phase]) for phase, ours in patched["logits"].items()
        }
        errors = [phase["relative_error"] for phase in logits.values()]
        agree = all(error is not None and error <= tolerance for error in errors)
        gain = {
            name: stock[figure] / patched[figure]
            for name, figure in zip(("prefill", "decode", "memory"), _FIGURES)
        }
    return {
        "model": job.model,
        "random_weights": job.model in PRESETS,
        **{name: getattr(job, name) for name in ("tokens", "batch", "steps", "device", "allocator")},
        **patched["setup"],
        "stock": _figures(stock),
        "patched": _figures(patched),
        "gain": gain,
        "logits": logits,
        "tolerance": tolerance,
        "agree": agree,
    }


def _figures(run: dict[str, Any]) -> dict[str, Any]:
    return {name: value for name, value in run.items() if name not in ("logits", "setup")}


def _agreement(ours: np.ndarray, stock: np.ndarray) -> dict[str, Any]:
    # Some models rule tokens out with -inf.
    compared = ~(np.isinf(stock) & (ours == stock))
    expected = stock[compared].astype(np.float64)
    with np.errstate(invalid="ignore"):
        error = np.linalg.norm(ours[compared] - expected) / (np.linalg.norm(expected) + 1e-30)
    same_choice = float(np.mean(ours.argmax(-1) == stock.argmax(-1)))
    return {"relative_error": finite(float(error)), "same_top_token": same_choice}


def show(result: dict[str, Any]) -> None:
    out, model, layers = console(), result["model"], result["layers"]
    out.print(f"{PRESETS[model].title}, RANDOM WEIGHTS" if result["random_weights"] else model, style="bold")
    out.print(
        f"{result['parameters'] / 1e6:,.0f}M parameters in {result['dtype']}; "
        f"{result['batch']} x {result['tokens']:,} tokens; {result['hardware']}; "
        f"threads: {result['threads']}; {result['allocator']} allocator"
    )
    for layer in layers:
        if not layer["patched"]:
            out.print(f"{layer['name']} stays on the stock path: {layer['reason']}", style="yellow")
    out.print(_table(result))
    if result["agree"] is None:
        reason = result["stock"]["out_of_memory"]
        out.print(f"Stock ran out of memory (it {reason}), so the logits were not compared.", style="yellow")
        return
    for phase, found in result["logits"].items():
        out.print(
            f"{phase.capitalize()} logits: relative error {format_error(found['relative_error'])}, "
            f"same top token {found['same_top_token']:.0%}"
        )
    verdict, style = ("agree", "bold green") if result["agree"] else ("DISAGREE", "bold red")
    out.print(f"Stock and patched {verdict} (tolerance {result['tolerance']:g}).", style=style)


def _table(result: dict[str, Any]) -> Table:
    def cells(run: dict[str, Any]) -> list[str]:
        if "out_of_memory" in run:
            return ["-", "-", "out of memory"]
        prefill, decode, peak = (run[figure] for figure in _FIGURES)
        return [
            f"{prefill:.2f} s, {result['batch'] * result['tokens'] / prefill:,.0f} tok/s",
            f"{1e3 * decode:.1f} ms, {result['batch'] / decode:,.1f} tok/s",
            f"{peak / 1e9:.2f} GB",
        ]

    table = Table("", "Stock", "Patched", "Gain", box=box.SIMPLE_HEAD)
    gains = [f"{gain:.1f}x" for gain in result["gain"].values()] if result["gain"] else ["-"] * 3
    labels = ("Prefill", "Decode step", "Peak memory")
    for row in zip(labels, cells(result["stock"]), cells(result["patched"]), gains):
        table.add_row(*row)
    return table
