"""Rewrites the tables in the README and the docs, and the README's chart, from `results/`."""

import re
import statistics

import sweep_tables
from tables import RESULTS, ROOT, NotMeasuredError, figure, load, machine_of, ms, share, table


def headline_cases():
    """(ours on all threads, ours on one, the fastest peer or None) for each case and dtype."""
    rows = load("headline.jsonl")
    threads = max(row["threads"] for row in rows)
    for ours in (row for row in rows if row["by"] == "hybridattn" and row["threads"] == threads):
        same = [
            row
            for row in rows
            if (row["case"], row["shape"]) == (ours["case"], ours["shape"]) and "seconds" in row
        ]
        peers = [row for row in same if row["by"] != "hybridattn"]
        yield (
            ours,
            next(row for row in same if row["threads"] == 1),
            min(peers, key=lambda row: row["seconds"], default=None),
        )


def machine():
    cases = [ours for ours, _, _ in headline_cases()]
    peaks = {
        dtype: statistics.median(x["peak_flops"] for x in cases if x["shape"]["dtype"] == dtype)
        for dtype in ("f32", "bf16")
    }
    first = cases[0]
    return (
        f"{first['machine']}, {first['threads']} threads: {peaks['f32'] / 1e9:.0f} GFLOP/s in float32, "
        f"{peaks['bf16'] / 1e9:.0f} in bfloat16, and {first['bandwidth'] / 1e9:.0f} GB/s from memory."
    )


def ops():
    rows = []
    for ours, single, peer in headline_cases():
        versus = (
            [peer["by"], ms(peer["seconds"]), f"{peer['seconds'] / ours['seconds']:.2f}x"]
            if peer
            else ["none", "", ""]
        )
        limit = f"{share(ours):.0%} of {ours['bound']}"
        rows.append(
            [
                ours["case"],
                ours["shape"]["dtype"],
                ms(ours["seconds"]),
                limit,
                *versus,
                f"{single['seconds'] / ours['seconds']:.2f}x",
            ]
        )
    return table(
        "Case | Type | ms | Share of the limit | Fastest peer | Its ms | Speed-up | Over one thread",
        rows,
        ours,
    )


def training():
    rows, found = [], load("training.jsonl")
    for case in dict.fromkeys(row["case"] for row in found):
        both, *peers = (row for row in found if row["case"] == case)
        peer = "".join(
            f"{row['seconds'] / both['seconds']:.1f}x {row['by']}" for row in peers if "seconds" in row
        )
        rows.append([case, ms(both["seconds"]), f"{both['over_forward']:.2f}x", peer])
    return table("Case | Forward and backward ms | Over the forward alone | Speed-up", rows, found[0])


def growth():
    rows = [
        [
            f"`{row['case']}`",
            ms(row["seconds"]),
            f"{share(row):.0%}",
            figure(max(row["extra_bytes"], 0) // 100_000 / 10),
        ]
        for row in load("growth.jsonl")
    ]
    return table("Case | ms | Share of the limit | Extra MB", rows, *load("growth.jsonl"))


def _model_case(row):
    return (
        f"`{row['model']}` {row['batch']} x {row['tokens']:,}"
        + ("" if row["dtype"] == "float32" else f", {row['dtype']}")
        + ("" if row["allocator"] == "fair" else ", default allocator")
    )


def _models():
    return sorted(
        load("models.json"), key=lambda row: (row["model"], row["dtype"], row["tokens"], row["batch"])
    )


def models():
    rows = []
    for row in _models():
        stock, ours = row["stock"], row["patched"]
        missing = "not run" if "skipped" in stock else "out of memory"
        rows.append(
            [_model_case(row)]
            + [
                f"{figure(unit * stock[name])} / {figure(unit * ours[name])} = "
                f"**{stock[name] / ours[name]:.2f}x**"
                if name in stock
                else f"{missing} / {figure(unit * ours[name])}"
                for name, unit in (("prefill_s", 1), ("decode_s", 1e3), ("peak_bytes", 1e-9))
            ]
        )
    return table("Preset, batch x tokens | Prefill s | Decode step ms | Peak GB", rows, *_models())


def whole_models(rows=None):
    rows = rows or list(load("whole_models.json").values())
    who = {
        "stock": "Stock",
        "patched": "Patched",
        "BF16": "llama.cpp",
        "Q8_0": "Its Q8_0",
        "Q4_0": "Its Q4_0",
    }
    lines = []
    for row in rows:
        for phase in ("prompt", "decode"):
            rate = {name: found[phase] for name, found in row["rates"].items() if found}
            cells = [figure(rate[name]) if name in rate else "not run" for name in who]
            ours = rate.get("patched")
            lead = f"**{ours / rate['BF16']:.2f}x**" if ours and "BF16" in rate else ""
            reached = f"{ours / rate['limit']:.0%} of " if ours else ""
            title = row["title"] if phase == "prompt" else ""
            lines.append([title, phase, *cells, lead, reached + figure(rate["limit"])])
    flops, bandwidth = (statistics.median(row[limit] for row in rows) for limit in ("flops", "bandwidth"))
    header = " | ".join(["Model", "Tokens a second", *who.values(), "Over llama.cpp", "Share of the limit"])
    return (
        f"{table(header, lines)}\n\n{machine_of(rows[0])}: {flops / 1e9:,.0f} GFLOP/s in bfloat16, "
        f"and {bandwidth / 1e9:.0f} GB/s from memory."
    )


def model_growth(rows=None):
    rows, lines = rows or load("model_growth.json"), []
    for row in rows:
        each = figure(row["peak"] / row["tokens"] / 1e3), ms(row["seconds"] / row["tokens"])
        lines.append([f"`{row['preset']}`", f"{row['tokens']:,}", *each])
    return table("Preset | Tokens | kB a token | ms a token", lines, *rows)


def under_load(rows=None):
    rows, lines = rows or load("under_load.json"), []
    for row in rows:
        least = next(other for other in rows if other["preset"] == row["preset"])
        times = [ms(row["stock"]), ms(row["patched"]), f"**{row['stock'] / row['patched']:.2f}x**"]
        lines.append([f"`{row['preset']}`", row["busy"], *times, f"{row['patched'] / least['patched']:.2f}x"])
    header = "Model | Busy programs | Stock ms | Patched ms | Speed-up | Patched, over its first row"
    return table(header, lines, *rows)


def model_shapes(found=None, worst=10):
    found = found or load("model_shapes.json")
    timed = [row | {"gain": row["stock_s"] / row["patched_s"]} for row in found["rows"] if "patched_s" in row]
    timed.sort(key=lambda row: row["gain"])
    groups = {}
    for row in timed:
        groups.setdefault((row["model"], row["precision"]), []).append(row["gain"])

    def name(row):
        return f"`{row['model']}` {row['precision']}, {row['shape']}"

    untimed = [row for row in found["rows"] if "patched_s" not in row]
    wrong = [f"**WRONG**: {name(row)}, error {row['error']:.2g}." for row in untimed if "error" in row]
    slowest = [[name(row), ms(row["stock_s"]), ms(row["patched_s"]), f"{row['gain']:.2f}x"] for row in timed]
    spread = [
        [
            f"`{model}` {precision}",
            len(gains),
            *(f"{pick(gains):.2f}x" for pick in (min, statistics.median, max)),
        ]
        for (model, precision), gains in sorted(groups.items())
    ]
    return "\n\n".join(
        [
            *wrong,
            table("Worst cases | Stock ms | Patched ms | Speed-up", slowest[:worst], found),
            table("Model | Cases | Worst | Median | Best", spread),
            f"{machine_of(found)}. {sum(row['gain'] < 1 for row in timed)} of {len(timed)} cases are slower "
            f"than stock. {len(untimed) - len(wrong)} larger ones were left out as too slow for stock.",
        ]
    )


def model_adapters(found=None):
    found = found or load("model_adapters.json")
    rows = [
        [
            row["case"],
            ms(row["patched_s"]),
            row["against"],
            ms(row["other_s"]),
            f"{row['other_s'] / row['patched_s']:.2f}x",
        ]
        for row in found["rows"]
    ]
    header = "Case | Patched with LoRA, ms | Against | Its ms | Speed-up"
    return table(header, rows, found)


def model_calls(found=None):
    found = found or load("model_calls.json")
    rows = [
        [
            f"`{row['model']}`",
            *("{from_python:,} ({with_nested:,})".format(**row[side]) for side in ("stock", "patched")),
        ]
        for row in found["rows"]
    ]
    return table("Calls from Python (with those that they make) | Stock | Patched", rows, found)


def _interface(part):
    """One part of `interfaces.py`'s results, and the machine that it ran on."""
    found = load("interfaces.json")
    return found[part], found[f"{part}_machine"]


def layers():
    found, machine = _interface("layers")
    rows = [
        [name, *(f"{ms(x['seconds'])} ms, {x['kernels']:.0%}" for x in by_layer.values())]
        for name, by_layer in found.items()
    ]
    return table(" | ".join(["Call", *next(iter(found.values()))]), rows, machine)


def fixed_costs():
    (start_up, start_up_machine), (calls, calls_machine) = _interface("start_up"), _interface("calls")
    rows = [
        ["First use, compiling every forward kernel", f"{start_up['compiling']:.1f} s"],
        ["The same in a later process", f"{start_up['later']:.2f} s"],
        *([f"A call of `{name}`", f"{1e6 * seconds:.1f} µs"] for name, seconds in calls.items()),
    ]
    return table("What | Time", rows, start_up_machine, calls_machine)


def items():
    found, machine = _interface("items")
    rows = [[name, x["items"], f"{x['busy']:.0%}"] for name, x in found.items()]
    return f"{table('One sequence | Items | Cores busy', rows)}\n\nWith the tiles of {machine['machine']}."


def _chats_over(rate, base):
    return lambda x: f"{x[rate] / x[base]:.2f}x" if base in x else "not run"


# row -> the target of `engine.py` that measures it, and its cell
_ENGINE_ROWS = {
    "16 chats at once, tokens a second": ("chats", lambda x: figure(x["together"])),
    "Over llama.cpp's 16 chats": ("chats", _chats_over("together", "llama.cpp")),
    "Over the same chats one after another": ("chats", _chats_over("together", "alone")),
    "One chat, over patched `generate`": ("chats", _chats_over("alone", "generate")),
    "First token of a first and a second turn behind 8,192 tokens": (
        "turn",
        lambda x: f"{x['first_s']:.1f} s, {x['second_s']:.2f} s",
    ),
    "1,000 requests with random cancellations": (
        "leaks",
        lambda x: "{} leaked; {:,} MiB resident after 250, and {:,} at the end".format(
            x["leaked"] or "nothing", x["resident_mib_by_quarter"][0], x["resident_mib_by_quarter"][-1]
        ),
    ),
}


def engine():
    found = load("engine.json")
    presets = list(dict.fromkeys(name.split()[0] for name in found))
    rows = [
        [name, *(cell(run) if (run := found.get(f"{preset} {target}")) else "not run" for preset in presets)]
        for name, (target, cell) in _ENGINE_ROWS.items()
    ]
    return table(" | ".join(["What", *(f"`{preset}`" for preset in presets)]), rows, *found.values())


def vllm():
    found = load("vllm.json").values()
    rows = [
        [
            f"`{row['model']}`",
            *(figure(row[f"{phase}_tokens_a_second"]) for phase in ("prefill", "decode")),
            *(f"{row[f'adapter_percent_of_{whole}']:.1f}%" for whole in ("step", "forward")),
        ]
        for row in found
    ]
    rates = "Prompt tokens a second | Decoded tokens a second"
    return table(f"Model | {rates} | The adapter's share of a step | Of the forward pass", rows, *found)


def serving():
    found = load("serving.json")
    first, batch = found["first_token"], found["decode_batch"]
    return table(
        "What | Time",
        [
            [
                f"First token behind {found['settings']['prefix']:,} shared tokens, cold",
                f"{first['cold_s']:.2f} s",
            ],
            ["The same for a second request", f"{first['warm_s']:.3f} s, **{first['speedup']:.0f}x** sooner"],
            ["Preparing a decode batch of 64 sequences, repeatedly", f"{batch['prepare_us']:.0f} µs"],
            [
                "The same straight after the model, on cold processor caches",
                f"{batch['prepare_after_model_us']:.0f} µs",
            ],
        ],
        found["settings"],
    )


def context_parallel():
    rows = [
        [
            row["case"],
            f"{row['tokens']:,}",
            f"{row['bytes_received']:,}",
            ms(row["one_process_s"]),
            f"{row['speedup']:.2f}x",
        ]
        for row in load("context_parallel.json")
    ]
    return table(
        "Case | Tokens | Bytes a rank receives | One process ms | Speed-up with two",
        rows,
        *load("context_parallel.json"),
    )


def draw_chart():
    from matplotlib.figure import Figure

    cases = [
        (ours, peer)
        for ours, _, peer in headline_cases()
        if ours["shape"]["dtype"] == "f32" and "gate" not in ours["shape"]
    ]
    chart = Figure(figsize=(9, 1 + 0.4 * len(cases)), layout="constrained")
    axes, places = chart.subplots(), range(len(cases))
    bars = axes.barh(
        [at - 0.2 for at in places],
        [100 * share(ours) for ours, _ in cases],
        0.4,
        color="#1f6feb",
        label="hybridattn",
    )
    axes.bar_label(bars, [f"{peer['seconds'] / ours['seconds']:.1f}x" for ours, peer in cases], padding=3)
    theirs = [100 * ours["limit_seconds"] / peer["seconds"] for ours, peer in cases]
    axes.barh([at + 0.2 for at in places], theirs, 0.4, color="#aab2bd", label="fastest peer")
    axes.set_yticks(places, [ours["case"] for ours, _ in cases])
    axes.set(xlabel=f"% of the machine's limit (float32, {cases[0][0]['machine']})", xlim=(0, 110))
    axes.invert_yaxis()
    axes.spines[["top", "right"]].set_visible(False)
    chart.legend(loc="outside upper right", ncols=2, frameon=False)
    chart.savefig(ROOT / "docs" / "speed.png", dpi=110)


def binding_limit(row, limits):
    """Which of a GPU's limits binds a case, and the seconds that it allows."""
    bounds = {"matmul": row["flops"] / limits["flops"], "copy": row["bytes"] / limits["bandwidth"]}
    return max(bounds.items(), key=lambda bound: bound[1])


def _gpu_cases(saved):
    for name, row in saved["cases"].items():
        times = {by: run["seconds"] for by, run in row["runs"].items() if "seconds" in run}
        if "hybridattn" not in times:
            yield [f"`{name}`", f"**{row['runs']['hybridattn']['failure']}**", "", ""]
            continue
        ours, (bound, least) = times.pop("hybridattn"), binding_limit(row, saved["limits"])
        peers = ", ".join(f"{by} {seconds / ours:.2f}x" for by, seconds in times.items())
        yield [f"`{name}`", ms(ours), f"{least / ours:.0%} of {bound}", peers]


def _gpu_models(saved):
    for name, row in saved["models"].items():
        ours, stock = row["hybridattn"], row.get("stock", {})
        cells = [f"{ms(stock[x])} / {ms(ours[x])} = **{stock[x] / ours[x]:.2f}x**" for x in stock]
        yield [f"`{name}`", *(cells or [f"**{ours['failure']}**", ""])]


def _gpu_tiles(saved):
    for name, tried in saved["tiles"].items():
        times = {change: run["seconds"] for change, run in tried.items() if "seconds" in run}
        if "unchanged" in times:
            best = min(times, key=times.get)
            yield [f"`{name}`", len(tried) - 1, best, f"{times['unchanged'] / times[best]:.2f}x"]


def gpu_run(saved, with_tiles=False):
    versions, limits = saved["versions"], saved.get("limits")
    text = f"{saved['device']}, commit {saved['commit']}, "
    text += f"PyTorch {versions['torch']}, Triton {versions['triton']}."
    if limits:
        text += f" PyTorch's matmul reached {limits['flops'] / 1e12:.0f} TFLOP/s,"
        text += f" and its copy {limits['bandwidth'] / 1e9:,.0f} GB/s."
    for title, found in ("Stages", saved["stages"]), ("Tests", saved["tests"]):
        if found:
            text += f"\n{title}: {', '.join(f'{name} {outcome}' for name, outcome in found.items())}."
    stock = "stock with fla" if saved.get("with_fla") else "stock"
    tables = {
        "Case | ms | Share of the limit | Peers' time over ours": _gpu_cases(saved),
        f"Model, batch x tokens | Prompt ms, {stock} / patched | Decode step ms": _gpu_models(saved),
        "Case | Other tiles tried | The fastest | Its gain": _gpu_tiles(saved) if with_tiles else (),
    }
    filled = [table(header, rows) for header, lines in tables.items() if (rows := list(lines))]
    return "\n\n".join([text, *filled])


def gpu():
    return "\n\n".join(gpu_run(load(path.name)) for path in sorted(RESULTS.glob("gpu-*.json")))


def _rewritten(block):
    try:
        return f"{block[1]}{(vars(sweep_tables) | globals())[block[2]]()}\n{block[3]}"
    except NotMeasuredError:
        return block[0]


def rewrite_pages():
    """A block between `<!-- name -->` and `<!-- end -->` gets the text of the function of that name."""
    block = re.compile(r"(<!-- (\w+) -->\n).*?(<!-- end -->)", re.DOTALL)
    for page in ROOT / "README.md", ROOT / "docs" / "benchmarks.md", ROOT / "docs" / "gpu.md":
        page.write_text(block.sub(_rewritten, page.read_text()))


def main():
    rewrite_pages()
    draw_chart()


if __name__ == "__main__":
    main()
