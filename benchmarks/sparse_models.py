"""DeepSeek-V4, Qwen4 and MiniMax-M3 on a CPU, at their real widths in bfloat16.

    python benchmarks/sparse_models.py memory CSA     the peak of one of DeepSeek-V4-Flash's attention modules
    python benchmarks/sparse_models.py growth qwen4   a preset's time and memory at two lengths

`benchmarks/models.py` compares the presets with stock, and `benchmarks/run.py` times the ops alone.
"""

import argparse
import json
import sys
import time

import report
import torch

import hybridattn
from hybridattn.backends.cpu.target import describe
from hybridattn.cli import loading
from hybridattn.cli.isolation import memory_bytes, run_isolated
from hybridattn.cli.job import Job
from hybridattn.cli.presets import PRESETS
from hybridattn.testing.accuracy import relative_error

DTYPE = torch.bfloat16
LAYER_TYPES = {
    "window": "sliding_attention",
    "CSA": "compressed_sparse_attention",
    "HCA": "heavily_compressed_attention",
}
CHECKED_TOKENS = 192
LAYER_TOLERANCE = 2e-2  # of a bfloat16 layer against the stock one


def normal(*shape):
    return torch.randn(shape).to(DTYPE)


@torch.no_grad()
def module_peak(job, _patched, _progress):
    preset = PRESETS["deepseek-v4"]
    one_layer = {"num_hidden_layers": 1, "layer_types": [LAYER_TYPES[job.model]], "mlp_layer_types": ["moe"]}
    stack = loading.build_preset(preset._replace(config=preset.config | one_layer), DTYPE).eval().model
    # Without the rest of the layer, whose residual streams are four times as wide as the hidden states.
    module = stack.layers[0].self_attn
    hidden = normal(1, job.tokens, stack.config.hidden_size)
    expected = attend(stack, module, hidden[:, :CHECKED_TOKENS])
    hybridattn.patch(module)
    start = time.perf_counter()
    found = attend(stack, module, hidden)
    seconds = time.perf_counter() - start
    error = relative_error(found[:, :CHECKED_TOKENS], expected)
    yield {"seconds": seconds, "peak": memory_bytes("self", "VmHWM"), "error": error}


def attend(stack, module, hidden):
    """Calls the module on its own, so it is given the whole T x T mask, and that counts towards the peak."""
    tokens, window = hidden.shape[1], stack.config.sliding_window
    positions = torch.arange(tokens)[None]
    mask = hidden.new_full((tokens, tokens), torch.finfo(DTYPE).min)
    for distance in range(min(window, tokens)):
        mask.diagonal(-distance).zero_()
    masks = {"sliding_attention": mask[None, None], "compression": torch.arange(tokens + 1)[None]}
    kind = module.rope_layer_type
    embeddings = {kind: stack.rotary_emb(hidden, position_ids=positions, layer_type=kind)}
    return module(hidden, embeddings, positions, masks)[0]


def memory(options):
    for kind in options.kinds:
        found = run_isolated(module_peak, Job(kind, options.tokens, allocator="default"), True, print)
        if not found["error"] < LAYER_TOLERANCE:
            sys.exit(f"{kind} is wrong: its relative error is {found['error']:.1e}")
        print(f"{kind}, {options.tokens:,} tokens: {found['peak'] / 1e9:.2f} GB, {found['seconds']:.1f} s")


@torch.no_grad()
def prefill_peak(job, _patched, _progress):
    model = hybridattn.patch(loading.build_preset(PRESETS[job.model], DTYPE).eval())
    ids = torch.randint(model.config.vocab_size, (1, job.tokens))
    model(ids[:, :CHECKED_TOKENS], logits_to_keep=1)
    before, start = memory_bytes("self", "VmRSS"), time.perf_counter()
    logits = model(ids, use_cache=True, logits_to_keep=1).logits
    seconds = time.perf_counter() - start
    yield {
        "seconds": seconds,
        "peak": memory_bytes("self", "VmHWM") - before,
        "finite": bool(logits.isfinite().all()),
    }


def growth(options):
    rows = []
    for tokens in options.tokens:
        found = run_isolated(prefill_peak, Job(options.preset, tokens, allocator="default"), True, print)
        if not found["finite"]:
            sys.exit(f"the logits of {tokens:,} tokens are not finite")
        rows.append({"preset": options.preset, "tokens": tokens, "machine": describe(), **found})
        rows[-1]["threads"] = torch.get_num_threads()
    path = report.RESULTS / "model_growth.json"
    others = (
        [row for row in report.load(path.name) if row["preset"] != options.preset] if path.exists() else []
    )
    path.write_text(json.dumps(others + rows, indent=1) + "\n")
    print(report.model_growth(rows))


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parts = parser.add_subparsers(required=True)
    commands = {run: parts.add_parser(run.__name__) for run in (memory, growth)}
    for run, command in commands.items():
        command.set_defaults(run=run)
    commands[memory].add_argument("kinds", nargs="+", choices=LAYER_TYPES)
    commands[memory].add_argument("--tokens", type=int, default=32768)
    commands[growth].add_argument("preset", choices=PRESETS)
    commands[growth].add_argument("--tokens", type=int, nargs="+", default=[4096, 40960])
    options = parser.parse_args()
    torch.manual_seed(0)
    options.run(options)


if __name__ == "__main__":
    main()
