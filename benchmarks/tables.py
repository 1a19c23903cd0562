"""Reading and saving results, and the pieces of the docs' tables."""

import json
from pathlib import Path

ROOT = Path(__file__).parents[1]
RESULTS = ROOT / "benchmarks" / "results"


class NotMeasuredError(Exception):
    """A table's benchmark has not been run yet."""


def load(name):
    if not (RESULTS / name).exists():
        raise NotMeasuredError(name)
    text = (RESULTS / name).read_text()
    return [json.loads(line) for line in text.splitlines()] if name.endswith("l") else json.loads(text)


def save_parts(name, parts):
    """Replaces some entries of a saved object and keeps the others, so that runs add up."""
    earlier = load(name) if (RESULTS / name).exists() else {}
    (RESULTS / name).write_text(json.dumps(earlier | parts, indent=1) + "\n")


def this_machine():
    """What every result records, so that its table can name the CPU."""
    import torch

    from hybridattn.backends.cpu.target import describe

    return {"machine": describe(), "threads": torch.get_num_threads()}


def machine_of(*results):
    names = (f"{x['machine']}, {x['threads']} thread{'s' * (x['threads'] > 1)}" for x in results)
    return "; ".join(dict.fromkeys(names))


def table(header, rows, *results):
    """With `results`, a line under the table names the CPU that they ran on."""
    columns = header.split(" | ")
    lines = ["| " + " | ".join(map(str, row)) + " |" for row in [columns, ["---"] * len(columns), *rows]]
    return "\n".join(lines) + (f"\n\n{machine_of(*results)}." if results else "")


def figure(value):
    return f"{value:,.0f}" if value >= 100 else f"{value:.3g}"


def ms(seconds):
    return figure(1e3 * seconds)


def share(row):
    return row["limit_seconds"] / row["seconds"]
