"""Whole models on a CPU: stock and patched transformers in bfloat16, beside llama.cpp.

    python benchmarks/whole_models.py                        everything; saved, and written into the docs
    python benchmarks/whole_models.py qwen --who patched     part of it

The models are presets of `hybridattn compare`, with random weights. The first run builds llama.cpp and writes
7 GB of GGUF files. A case is saved only if it ran with every contestant and at its own sizes.
"""

import argparse
import copy
import json
import sys
import time
from collections import defaultdict
from functools import lru_cache
from pathlib import Path
from typing import NamedTuple

import limits
import report
import torch
import transformers
from llama_peer import LlamaCpp

import hybridattn
from hybridattn.backends.cpu.target import describe
from hybridattn.cli import judgement, loading, measurement
from hybridattn.cli.isolation import keep_freed_memory
from hybridattn.cli.presets import PRESETS

FORMS = ["BF16", "Q8_0", "Q4_0"]  # of llama.cpp's weights
CONTESTANTS = ["stock", "patched", *FORMS]
FILLED_AT_ONCE, CHECKED_TOKENS = 512, 384


class Case(NamedTuple):
    title: str
    preset: str
    prompt: int = 384
    cached: int = 0  # tokens before the prompt
    batch: int = 1
    steps: int = 16
    repeats: int = 2  # The best counts.
    turns: int = (
        1  # of the patched model and llama.cpp's bfloat16, so that both meet the memory at its fastest
    )


CASES = {
    "qwen": Case("Qwen3.5-0.8B", "qwen3.5-0.8b", turns=4),
    "qwen-batch": Case("Qwen3.5-0.8B, 16 sequences", "qwen3.5-0.8b", prompt=128, batch=16, repeats=1),
    "kimi": Case("Kimi Linear with experts", "kimi-linear-moe", turns=4),
    "kimi-deep": Case("Kimi Linear with experts, behind 8,192 tokens", "kimi-linear-moe", cached=8192),
}


@lru_cache(1)
def build_model(preset):
    return loading.build_preset(PRESETS[preset], torch.bfloat16).eval()


def random_ids(model, batch, tokens):
    return torch.randint(model.config.vocab_size, (batch, tokens))


def check(model, case):
    """Judges the patched model as `hybridattn compare` does, on an empty cache."""
    torch.manual_seed(0)
    prompt, fed = (random_ids(model, case.batch, count) for count in (CHECKED_TOKENS // case.batch, 8))
    tokens = measurement.Tokens(prompt, fed)
    stock, exact = measurement.logits_of(model, tokens), measurement.run_in_float32(model, tokens)
    patched = measurement.logits_of(hybridattn.patch(model), tokens)
    hybridattn.unpatch(model)
    verdict = judgement.judge(patched, stock, exact, judgement.TOLERANCES["bfloat16"])
    if not verdict["agree"]:
        sys.exit(f"{case.title}: the patched model is wrong: {verdict['logits']}")
    return verdict["logits"]


def run(model, batch, tokens, cache=None, calls=1):
    """Tokens a second over all calls, and the cache after them."""
    ids = random_ids(model, batch, tokens * calls).split(tokens, 1)
    start = time.perf_counter()
    for part in ids:
        cache = model(part, cache=cache, use_cache=True, logits_to_keep=1).cache
    return batch * tokens * calls / (time.perf_counter() - start), cache


def rates(model, case):
    # The warm-up. A decode step is recorded at its second call, and replayed from its third.
    run(model, case.batch, 1, run(model, case.batch, case.prompt)[1], calls=3)
    filled = (
        run(model, case.batch, FILLED_AT_ONCE, calls=case.cached // FILLED_AT_ONCE)[1]
        if case.cached
        else None
    )
    samples = []
    for _ in range(case.repeats):
        prompt, cache = run(model, case.batch, case.prompt, copy.deepcopy(filled))
        samples.append({"prompt": prompt, "decode": run(model, case.batch, 1, cache, case.steps)[0]})
    return best(samples)


def best(samples):
    return {name: max(sample[name] for sample in samples) for name in samples[0]}


def stock_rates(model, case, patience):
    """On the faster of eager and SDPA attention, or None if one would take more than `patience` seconds."""
    tokens = case.batch * (case.cached + (1 + case.repeats) * case.prompt)
    if tokens / run(model, 1, min(case.prompt, 128))[0] > patience:
        return None
    samples = []
    for attention in ("eager", "sdpa"):
        model.set_attn_implementation(attention)
        samples.append(rates(model, case))
    return best(samples)


def machine_limits():
    return {"flops": limits.peak_flops(bfloat16=True), "bandwidth": limits.bandwidth()}


def count_weights(model, tokens):
    """The layers' weights that one token uses, those that a step of `tokens` reads, and the head's."""
    used = read = 0.0
    for name, weight in model.model.layers.named_parameters():
        share = model.config.num_experts_per_tok / len(weight) if ".experts." in name else 1
        used += share * weight.numel()
        read += (1 - (1 - share) ** tokens) * weight.numel()
    return used, read, model.lm_head.weight.numel()


def limit_rates(model, case, flops, bandwidth):
    """From the weights alone. Attention and caches count as free, and the head runs once for a prompt."""
    used, read, head = count_weights(model, case.batch)
    step_seconds = max(2 * (read + head) / bandwidth, 2 * (used + head) * case.batch / flops)
    return {"prompt": flops / (2 * (used + head / case.prompt)), "decode": case.batch / step_seconds}


def measure(case, who, llama, patience):
    model, found = build_model(case.preset), {}
    row = {**case._asdict(), "machine": describe(), "threads": torch.get_num_threads()}
    forms = [form for form in FORMS if form in who]
    files = [llama.model_file(case.preset, build_model, form) for form in forms]
    if "patched" in who:
        row["logits"] = check(model, case)
    before = machine_limits()
    if "stock" in who:
        found["stock"] = stock_rates(model, case, patience)
    samples = defaultdict(list)
    for turn in range(case.turns):
        if "patched" in who:
            samples["patched"].append(rates(hybridattn.patch(model), case))
            hybridattn.unpatch(model)
        if due := {form: file for form, file in zip(forms, files) if form == "BF16" or not turn}:
            for form, sample in zip(due, llama.rates(case, list(due.values()))):
                samples[form].append(sample)
    found |= {name: best(taken) for name, taken in samples.items()}
    reached = best([before, machine_limits()])  # A shared machine's speed wanders.
    return row | reached | {"rates": found | {"limit": limit_rates(model, case, **reached)}}


def save(name, row):
    path = report.RESULTS / "whole_models.json"
    saved = (report.load(path.name) if path.exists() else {}) | {name: row}
    path.write_text(json.dumps({name: saved[name] for name in CASES if name in saved}, indent=1) + "\n")
    report.rewrite_pages()


@torch.no_grad()
def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("cases", nargs="*", default=list(CASES), help=", ".join(CASES))
    parser.add_argument(
        "--who", nargs="+", choices=CONTESTANTS, default=CONTESTANTS, help="capitals: llama.cpp"
    )
    parser.add_argument("--llama", type=Path, default=report.ROOT / "build" / "llama.cpp", metavar="FOLDER")
    parser.add_argument("--patience", type=float, default=30, help="skip stock past this many seconds a run")
    sizes = ["prompt", "steps", "repeats", "turns"]
    for size in sizes:
        parser.add_argument(f"--{size}", type=int, help="in place of the case's own")
    options = parser.parse_args()
    if unknown := set(options.cases) - set(CASES):
        parser.error(f"no case is called {', '.join(unknown)}")
    changed = {size: value for size in sizes if (value := getattr(options, size))}
    keep_freed_memory()
    transformers.logging.set_verbosity_error()
    llama = LlamaCpp(options.llama, torch.get_num_threads()) if set(options.who) & set(FORMS) else None
    rows = []
    for name in options.cases:
        rows.append(measure(CASES[name]._replace(**changed), options.who, llama, options.patience))
        print(name, json.dumps(rows[-1]["rates"]), file=sys.stderr)
        if set(options.who) == set(CONTESTANTS) and not changed:
            save(name, rows[-1])
    print(report.whole_models(rows))


if __name__ == "__main__":
    main()
