"""A result of `hybridattn compare`, for people to read."""

from collections import Counter, defaultdict
from typing import Any

from rich import box
from rich.console import Console
from rich.table import Table

from hybridattn.cli.output import console, format_error
from hybridattn.cli.presets import PRESETS


def show(result: dict[str, Any]) -> None:
    out, model = console(), result["model"]
    out.print(f"{PRESETS[model].title}, RANDOM WEIGHTS" if result["random_weights"] else model, style="bold")
    out.print(
        f"{result['parameters'] / 1e6:,.0f}M parameters in {result['dtype']}; "
        f"{result['batch']} x {result['tokens']:,} tokens; {result['hardware']}; "
        f"threads: {result['threads']}; {result['allocator']} allocator"
    )
    _show_layers(out, result["layers"])
    if cut := result.get("text_cut"):
        out.print(f"Only the text's first {result['tokens']:,} tokens were used: {cut}.", style="yellow")
    out.print(_table(result))
    if fastest := result["stock"].get("attention"):
        out.print(
            f"Stock's faster attention: {fastest['prefill']} in prefill, {fastest['decode']} in decoding."
        )
    _show_continuations(out, result)
    _show_verdict(out, result)


def _show_layers(out: Console, layers: list[dict[str, Any]]) -> None:
    taken = Counter(layer["kind"] for layer in layers if layer["patched"])
    out.print("Patched: " + ", ".join(f"{count} x {kind}" for kind, count in taken.items()))
    left = defaultdict(list)
    for layer in layers:
        if not layer["patched"]:
            left[layer["reason"]].append(layer["name"])
    for reason, (first, *others) in left.items():
        subject = f"{first} and {len(others)} more stay" if others else f"{first} stays"
        out.print(f"{subject} on the stock path: {reason}", style="yellow")


def _table(result: dict[str, Any]) -> Table:
    def cells(run: dict[str, Any]) -> list[str]:
        if "out_of_memory" in run:
            return ["-", "-", "out of memory"]
        prefill, decode = run["prefill_s"], run["decode_s"]
        return [
            f"{prefill:.2f} s, {result['batch'] * result['tokens'] / prefill:,.0f} tok/s",
            f"{1e3 * decode:.1f} ms, {result['batch'] / decode:,.1f} tok/s",
            f"{run['peak_bytes'] / 1e9:.2f} GB",
        ]

    table, runs = (
        Table("", "Stock", "Patched", "Gain", box=box.SIMPLE_HEAD),
        (result["stock"], result["patched"]),
    )
    gains = [f"{gain:.1f}x" for gain in result["gain"].values()] if result["gain"] else ["-"] * 3
    for row in zip(("Prefill", "Decode step", "Peak memory"), *map(cells, runs), gains):
        table.add_row(*row)
    if "perplexity" in result["patched"]:
        perplexities = (run.get("perplexity") for run in runs)
        table.add_row("Perplexity", *("-" if value is None else f"{value:,.3f}" for value in perplexities))
    return table


def _show_continuations(out: Console, result: dict[str, Any]) -> None:
    for side in ("stock", "patched"):
        if "continuation" in result[side]:
            out.print(f"{side.capitalize()} continues:", style="bold")
            # The margin keeps the model's lines apart from ours.
            written = result[side]["continuation"].replace("\n", "\n  | ")
            out.print(f"  | {written}" if written else "  (it ends the text at once)", soft_wrap=True)


def _show_verdict(out: Console, result: dict[str, Any]) -> None:
    if result["agree"] is None:
        reason = result["stock"]["out_of_memory"]
        out.print(f"Stock ran out of memory (it {reason}), so the logits were not compared.", style="yellow")
        return
    rule = f"tolerance {result['tolerance']:g}"
    for phase, found in result["logits"].items():
        out.print(
            f"{phase.capitalize()} logits: relative error {format_error(found['relative_error'])}, "
            f"same top token {found['same_top_token']:.0%}"
        )
        if result["judged_against"] == "float32":
            limits = (f"{format_error(limit)} {kind}" for kind, limit in result["limits"].items())
            rule = f"stock's own error allows {', '.join(limits)}"
            stock, patched = (
                f"{format_error(errors['overall'])} overall, {format_error(errors['median'])} median"
                for errors in (found["stock_error"], found["patched_error"])
            )
            out.print(f"  against float32: stock {stock}; patched {patched}", soft_wrap=True)
    verdict, style = ("agree", "bold green") if result["agree"] else ("DISAGREE", "bold red")
    out.print(f"Stock and patched {verdict} ({rule}).", style=style)
    if not result["agree"] and result["dtype"] != "float32":
        out.print("--dtype float32 tells a fault from a near tie, such as one between two experts.")
