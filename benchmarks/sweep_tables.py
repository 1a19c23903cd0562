"""The sweeps' tables. All rank by share of the limit, so that the widest gap comes first."""

import statistics

from suites import SPARSE_MODELS
from tables import NotMeasuredError, load, machine_of, ms, share, table

LEAST_SHARES = {"sweep": 0.5, "backward": 0.35}
LEAST_SECONDS = {"sweep": 1e-3, "backward": 0}  # Shorter forward calls are mostly their Python.


def _on_all_threads(suite):
    rows = load(f"{suite}.jsonl")
    return [row for row in rows if row["threads"] == rows[0]["threads"]]


def _cases(rows):
    ranked = sorted(rows, key=share)
    lines = [[f"`{x['case']}`", ms(x["seconds"]), f"{share(x):.0%} of {x['bound']}"] for x in ranked]
    return table("Case | ms | Share of the limit", lines, *rows)


def _families(rows):
    shares = {}
    for row in sorted(rows, key=share):
        name = f"`{row['family']}`" + " through a drop-in" * row["shape"].get("drop_in", False)
        shares.setdefault(name, []).append(share(row))
    lines = [
        [name, len(found), *(f"{pick(found):.0%}" for pick in (min, statistics.median, max))]
        for name, found in shares.items()
    ]
    flops = max(row["peak_flops"] for row in rows)
    bandwidth = statistics.median(row["bandwidth"] for row in rows)
    limits = f"up to {flops / 1e9:,.0f} GFLOP/s, and {bandwidth / 1e9:.0f} GB/s from memory"
    return f"{table('Family | Cases | Worst | Median | Best', lines)}\n\n{machine_of(*rows)}: {limits}."


def ranking(suite, rows):
    least, seconds = LEAST_SHARES[suite], LEAST_SECONDS[suite]
    judged = [row for row in rows if row["seconds"] > seconds]
    below = [row for row in judged if share(row) < least]
    cases = f"{len(judged)} cases" + (f" that take over {ms(seconds)} ms" if seconds else "")
    verdict = f"Of the {cases}, {len(below)} are under {least:.0%} of their limit"
    return f"{_families(rows)}\n\n{verdict}" + (f":\n\n{_cases(below)}" if below else ".")


def sweep():
    return ranking("sweep", _on_all_threads("sweep"))


def backward():
    return ranking("backward", _on_all_threads("backward"))


def sparse_models():
    names = {name for name, _, _ in SPARSE_MODELS}
    rows = [row for row in _on_all_threads("sweep") if row["case"] in names]
    if not rows:
        raise NotMeasuredError("the sparse models' cases")
    return _cases(rows)
