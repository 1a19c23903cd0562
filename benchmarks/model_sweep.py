"""Looks for cases in which a patched model is slower than stock, on small models that nothing was tuned on.

    python benchmarks/model_sweep.py                  everything; saved, and written into the docs
    python benchmarks/model_sweep.py shapes --models llama --precisions bfloat16 --tokens 48 49
    python benchmarks/model_sweep.py adapters calls

shapes    prompts, batches, decoding and training, against the faster of stock's eager and SDPA attention
adapters  the cost of LoRA on every projection (needs peft)
calls     the PyTorch calls in a decode step of the whole-model presets

The models take turns in one process, so all meet the same load on the host, and each one's best time counts.
"""

import argparse
import copy
import json
import sys
import time
from typing import NamedTuple

import report
import torch
import transformers

import hybridattn
from hybridattn.backends.cpu.target import describe
from hybridattn.cli import loading
from hybridattn.cli.isolation import keep_freed_memory
from hybridattn.cli.presets import PRESETS, Preset
from hybridattn.testing.accuracy import relative_error

_SMALL = {"hidden_size": 640, "intermediate_size": 1728, "vocab_size": 8000, "num_hidden_layers": 2}
_EXPERTS = {"moe_intermediate_size": 320, "num_experts_per_tok": 4}
# name -> the model type, and its config
MODELS = {
    "llama": ("llama", _SMALL | {"num_attention_heads": 10, "num_key_value_heads": 2}),
    "deepseek": (
        "deepseek_v3",
        _SMALL
        | _EXPERTS
        | {"num_attention_heads": 5, "num_key_value_heads": 5, "q_lora_rank": 384, "kv_lora_rank": 256}
        | {"first_k_dense_replace": 1, "n_routed_experts": 24, "n_group": 4, "topk_group": 2},
    ),
    "qwen3-next": (
        "qwen3_next",
        _SMALL
        | _EXPERTS
        | {"layer_types": ["linear_attention", "full_attention"], "num_experts": 24}
        | {"num_attention_heads": 6, "head_dim": 128, "linear_num_key_heads": 3, "linear_num_value_heads": 6},
    ),
}
# name -> the weights' dtype. Autocast computes in bfloat16.
PRECISIONS = {
    "float32": torch.float32,
    "bfloat16": torch.bfloat16,
    "float16": torch.float16,
    "autocast": torch.float32,
}
# Kernels change their method at these numbers of tokens, so both sides of each are timed.
THRESHOLDS = [2, 4, 8, 12, 16, 24, 32, 64, 128, 256, 512, 1024]
PROMPTS = [1, *(tokens + more for tokens in THRESHOLDS for more in (0, 1)), 2048, 4096]
BATCHES = [1, 2, 3, 4, 5, 8, 9, 16, 17, 25, 32]
SECONDS_A_CASE, MOST_TURNS = 0.12, 15
HEAP_BYTES = 3 << 30
# In 16 bits a token may go to another expert, so only gross errors show. The test suite has the fine ones.
LARGEST_ERROR = {"float32": 1e-3, "bfloat16": 0.3, "float16": 0.3, "autocast": 0.3}


class Shape(NamedTuple):
    tokens: int
    batch: int = 1
    cached: int = 0
    training: bool = False

    def __str__(self):
        kind = "training" if self.training else "decode" if self.cached and self.tokens == 1 else "prompt"
        return f"{kind} {self.batch} x {self.tokens:,}" + f" behind {self.cached:,}" * bool(self.cached)


def series(prompts, batches):
    """Lists of shapes, each from quick to slow."""
    return [
        [Shape(tokens) for tokens in sorted(prompts)],
        [Shape(1, batch, cached=24) for batch in sorted(batches)],
        [Shape(20, batch) for batch in sorted(batches)[1::4]],
        [Shape(tokens, cached=1000) for tokens in (1, 6, 100)],
        [Shape(16, training=True), Shape(100, batch=4, training=True)],
    ]


def build(name, dtype):
    return loading.build_preset(PRESETS.get(name) or Preset(name, *MODELS[name], 0), dtype).eval()


def versions_of(model):
    eager = copy.deepcopy(model)
    eager.set_attn_implementation("eager")
    return {"sdpa": model, "eager": eager, "patched": hybridattn.patch(copy.deepcopy(model))}


def steps_of(models, shape, autocast=False):
    """For each model, a function that runs `shape` and returns the last logits. The first fills the cache."""
    first = next(iter(models.values()))
    ids = torch.randint(first.config.vocab_size, (shape.batch, shape.cached + shape.tokens))
    earlier, ids = ids.tensor_split([shape.cached], 1)
    precision = torch.autocast("cpu", torch.bfloat16, enabled=autocast)

    @torch.no_grad()
    @precision
    def infer(model, ids, cache):
        return model(ids, cache=cache, use_cache=True, logits_to_keep=1)

    def train(model):
        with precision:
            output = model(ids, labels=ids, use_cache=False)
        output.loss.backward()
        model.zero_grad()
        return output

    filled = infer(first, earlier, None).cache if shape.cached else None

    def step_of(model):
        cache = copy.deepcopy(filled)
        model.train(shape.training)
        return lambda: (train(model) if shape.training else infer(model, ids, cache)).logits[:, -1].detach()

    return {name: step_of(model) for name, model in models.items()}


def take_turns(steps, budget, least_turns=1):
    """Each step's best seconds, and its first result. The first turn also warms up."""
    seconds, results, running = {}, {}, dict(steps)
    deadline = None
    for turn in range(MOST_TURNS):
        for name, step in running.items():
            start = time.perf_counter()
            results.setdefault(name, step())
            seconds[name] = min(time.perf_counter() - start, seconds.get(name, float("inf")))
        if "eager" in running and seconds["eager"] > max(1.5 * seconds["sdpa"], 0.2):
            del running["eager"]  # It has lost, and would use up the time.
        deadline = deadline or time.perf_counter() + budget
        if turn >= least_turns and time.perf_counter() > deadline:
            break
    return seconds, results


def stock_seconds(seconds):
    return min(seconds["sdpa"], seconds["eager"])


def compare_shape(models, shape, precision, attempts=2):
    steps = steps_of(models, shape, precision == "autocast")
    seconds, logits = take_turns(steps, SECONDS_A_CASE)
    error = relative_error(logits["patched"], logits["sdpa"])
    if not error <= LARGEST_ERROR[precision]:
        # A token that goes to another expert can be off by half, in stock too. A fault repeats on new tokens.
        return compare_shape(models, shape, precision, attempts - 1) if attempts > 1 else {"error": error}
    if stock_seconds(seconds) < seconds["patched"]:  # A longer look tells a loss from noise.
        again, _ = take_turns(steps, 2 * SECONDS_A_CASE)
        seconds = {name: min(seconds[name], again[name]) for name in seconds}
    return {"error": error, "stock_s": stock_seconds(seconds), "patched_s": seconds["patched"]}


def shapes(options):
    rows = []
    for name in options.models:
        for precision in options.precisions:
            print(name, precision, file=sys.stderr)
            models = versions_of(build(name, PRECISIONS[precision]))
            for rising in series(options.tokens, options.batches):
                slow = False
                for shape in rising:
                    found = {} if slow else compare_shape(models, shape, precision)
                    slow = slow or found.get("stock_s", 0) > options.patience
                    rows.append({"model": name, "precision": precision, "shape": str(shape), **found})
    return rows


def with_lora(model):
    import peft

    torch.manual_seed(0)
    config = peft.LoraConfig(r=16, target_modules="all-linear", init_lora_weights=False)
    return peft.get_peft_model(copy.deepcopy(model), config)


def adapters(options):
    dtype, rows = loading.choose_dtype(None, torch.device("cpu")), []
    label = str(dtype).removeprefix("torch.")
    plain = build("mla", dtype)
    models = {"lora": hybridattn.patch(with_lora(plain)), "plain": hybridattn.patch(plain)}
    shape = Shape(1, cached=options.adapter_tokens * 2)
    seconds, _ = take_turns(steps_of(models, shape), 1)
    rows.append({"case": f"`mla` {shape}, {label}", "against": "patched without LoRA"})
    rows[-1] |= {"other_s": seconds["plain"], "patched_s": seconds["lora"]}
    shape = Shape(options.adapter_tokens, training=True)
    for name in options.models:
        seconds, logits = take_turns(steps_of(versions_of(with_lora(build(name, dtype))), shape), 1)
        if not relative_error(logits["patched"], logits["sdpa"]) <= LARGEST_ERROR[label]:
            sys.exit(f"{name} with LoRA: the patched model is wrong")
        rows.append({"case": f"`{name}` {shape}, {label}", "against": "stock with LoRA"})
        rows[-1] |= {"other_s": stock_seconds(seconds), "patched_s": seconds["patched"]}
    return rows


def count_calls(model):
    step = steps_of({"only": model}, Shape(1, cached=8))["only"]
    step()
    with torch.profiler.profile() as profile:
        step()
    calls = [event for event in profile.events() if "::" in event.name]
    return {"from_python": sum(event.cpu_parent is None for event in calls), "with_nested": len(calls)}


def calls(_options):
    rows = []
    for name in ("qwen3.5-0.8b", "kimi-linear-moe"):
        model = build(name, torch.bfloat16)
        rows.append(
            {"model": name, "stock": count_calls(model), "patched": count_calls(hybridattn.patch(model))}
        )
    return rows


PARTS = {"shapes": shapes, "adapters": adapters, "calls": calls}


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("parts", nargs="*", default=list(PARTS), help=", ".join(PARTS))
    parser.add_argument("--models", nargs="+", choices=MODELS, default=list(MODELS))
    parser.add_argument("--precisions", nargs="+", choices=PRECISIONS, default=list(PRECISIONS))
    parser.add_argument("--tokens", nargs="+", type=int, default=PROMPTS, help="the prompts' lengths")
    parser.add_argument("--batches", nargs="+", type=int, default=BATCHES)
    parser.add_argument(
        "--adapter-tokens", type=int, default=2048, help="trained on; decoding is behind twice that"
    )
    parser.add_argument(
        "--patience", type=float, default=1, help="go no larger once stock takes this many seconds"
    )
    parser.add_argument("--worst", type=int, default=25, help="how many of the worst shapes to print")
    options = parser.parse_args()
    if unknown := set(options.parts) - set(PARTS):
        parser.error(f"no part is called {', '.join(unknown)}")
    sizes = ("models", "precisions", "tokens", "batches", "adapter_tokens")
    complete = all(getattr(options, size) == parser.get_default(size) for size in sizes)
    keep_freed_memory()
    torch.ones(
        HEAP_BYTES, dtype=torch.uint8
    )  # Or whoever first needs the memory would pay for its page faults.
    transformers.logging.set_verbosity_error()
    wrong = False
    for part in options.parts:
        torch.manual_seed(0)
        found = {"machine": describe(), "threads": torch.get_num_threads(), "rows": PARTS[part](options)}
        limit = {"worst": options.worst} if part == "shapes" else {}
        print(getattr(report, f"model_{part}")(found, **limit), end="\n\n", flush=True)
        wrong |= any("error" in row and "patched_s" not in row for row in found["rows"])
        if complete:
            (report.RESULTS / f"model_{part}.json").write_text(json.dumps(found, indent=1) + "\n")
            report.rewrite_pages()
    return int(wrong)


if __name__ == "__main__":
    sys.exit(main())
