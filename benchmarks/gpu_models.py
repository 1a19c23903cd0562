"""Whole models on a GPU, patched beside stock, which uses fla's kernels where fla is installed."""

import statistics
import time
from functools import lru_cache

import torch
import transformers
from gpu_timing import OURS, device_and_dtype, is_rehearsal

import hybridattn
from hybridattn.cli import judgement, loading, measurement
from hybridattn.cli.presets import PRESETS

# preset, batch, tokens
MODELS = [
    ("qwen3.5-0.8b", 1, 8192),
    ("qwen3.5-0.8b", 16, 512),
    ("kimi-linear-moe", 1, 8192),
    ("kimi-linear-moe", 16, 512),
    ("mla", 1, 8192),
    ("dsa", 1, 8192),
]
CHECKED_TOKENS, REPEATS, STEPS = 384, 3, 12


@lru_cache(1)
def build_model(preset):
    device, dtype = device_and_dtype()
    transformers.logging.set_verbosity_error()
    return loading.build_preset(PRESETS[preset], dtype).to(device).eval()


def _random_ids(model, batch, tokens):
    return torch.randint(model.config.vocab_size, (batch, tokens), device=model.device)


def _agrees(model, tokens):
    """As `hybridattn compare` judges it."""
    tokens = measurement.Tokens(_random_ids(model, 1, min(tokens, CHECKED_TOKENS)), _random_ids(model, 1, 8))
    stock, exact = measurement.logits_of(model, tokens), measurement.run_in_float32(model, tokens)
    patched = measurement.logits_of(hybridattn.patch(model), tokens)
    hybridattn.unpatch(model)
    return judgement.judge(patched, stock, exact, judgement.TOLERANCES["bfloat16"])["agree"]


def _seconds(model, batch, tokens):
    """Medians for a prompt and for a decode step behind it, Python included."""

    def timed(count, cache=None):
        ids = _random_ids(model, batch, count)
        ids[0, 0].item()  # Reading a number waits for the GPU.
        start = time.perf_counter()
        output = model(ids, cache=cache, use_cache=True, logits_to_keep=1)
        output.logits[0, 0, 0].item()
        times.setdefault("prompt" if cache is None else "decode", []).append(time.perf_counter() - start)
        return output.cache

    times = {}
    for _ in range(1 + (1 if is_rehearsal() else REPEATS)):
        cache = timed(tokens)
    for _ in range(2 if is_rehearsal() else STEPS):
        cache = timed(1, cache)
    return {phase: statistics.median(samples[1:]) for phase, samples in times.items()}


@torch.no_grad()
def measure_model(preset, batch, tokens):
    model = build_model(preset)
    torch.manual_seed(0)
    if not _agrees(model, tokens):
        return {OURS: {"failure": "wrong logits"}}
    stock = _seconds(model, batch, tokens)
    ours = _seconds(hybridattn.patch(model), batch, tokens)
    hybridattn.unpatch(model)
    return {OURS: ours, "stock": stock}
