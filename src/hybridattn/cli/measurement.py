"""Measures one model, stock or patched, in the current process."""

import statistics
import time
from collections.abc import Iterator
from contextlib import contextmanager
from itertools import chain
from typing import Any, NamedTuple

import torch
import transformers
from torch import Tensor, nn
from torch.nn.utils import parametrize

from hybridattn.cli.isolation import memory_bytes
from hybridattn.cli.job import CommandError, Job, Progress
from hybridattn.cli.judgement import Exact, Logits
from hybridattn.cli.loading import choose_device, choose_dtype, load_model
from hybridattn.cli.output import finite
from hybridattn.cli.text import Text
from hybridattn.hf import LAYER_KINDS, patch, patch_report

# The logits of this many of the prompt's last tokens are compared.
_COMPARED_TOKENS = 32
_INDEXED_AT_ONCE = 1024  # tokens of the float32 run
# Short prompts are timed several times.
_ENOUGH_SECONDS = 1.0
_MOST_PREFILLS = 15


class Tokens(NamedTuple):
    prompt: Tensor  # [batch, tokens]
    fed: Tensor  # [batch, steps]. Decoding gets fixed tokens, so one different choice cannot part the runs.


@torch.no_grad()
def measure(job: Job, patched: bool, progress: Progress) -> Iterator[dict[str, Any]]:
    """Yields median times, peak memory and logits. For stock, yields again after each extra run."""
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    device = choose_device(job.device)
    dtype = choose_dtype(job.dtype, device)
    progress("loading the model")
    model = load_model(job.model, dtype, device)
    if patched:
        _patch(model)
    text = None if job.text is None else Text(job, model)
    tokens = _choose_tokens(job, model, text)
    result = _time(model, tokens, job.steps, progress)
    on_gpu = device.type == "cuda"
    result["peak_bytes"] = (
        torch.cuda.max_memory_allocated(device) if on_gpu else memory_bytes("self", "VmHWM")
    )
    result["setup"] = {
        "tokens": tokens.prompt.shape[1],
        "text_cut": text and text.cut,
        "dtype": str(dtype).removeprefix("torch."),
        "hardware": torch.cuda.get_device_name(device) if on_gpu else _describe_cpu(),
        "threads": torch.get_num_threads(),
        "parameters": model.num_parameters(),
        "torch": str(torch.__version__),
        "transformers": transformers.__version__,
        "layers": [layer._asdict() for layer in patch_report(model)],
    }
    if text is not None:
        progress("scoring and continuing the text")
        perplexity = text.perplexity(model)
        result |= {"perplexity": perplexity and finite(perplexity), "continuation": text.continuation(model)}
    yield result
    if patched:
        return
    # The extra runs below may run out of memory, so a result is yielded before each.
    if dtype is not torch.float32 and job.tolerance is None:
        progress("computing the logits in float32")
        result = result | {"exact": run_in_float32(model, tokens)}
        yield result
    if model.config.get_text_config()._attn_implementation == "sdpa":
        model.set_attn_implementation("eager")
        paths = {
            "sdpa": result,
            "eager": _time(model, tokens, job.steps, lambda step: progress(f"eager attention: {step}")),
        }
        faster = {phase: min(paths, key=lambda name: paths[name][f"{phase}_s"]) for phase in result["logits"]}
        yield (
            result
            | {"attention": faster}
            | {f"{phase}_s": paths[name][f"{phase}_s"] for phase, name in faster.items()}
        )


def _choose_tokens(job: Job, model: Any, text: Text | None) -> Tokens:
    if text is None:
        vocabulary, generator = model.get_input_embeddings().num_embeddings, torch.Generator().manual_seed(0)
        ids = torch.randint(vocabulary, (job.batch, job.tokens + job.fed_tokens), generator=generator)
    else:  # The text starts again after its end.
        ids = text.ids[torch.arange(len(text.ids) + job.fed_tokens) % len(text.ids)].repeat(job.batch, 1)
    return Tokens(*ids.to(model.device).tensor_split([-job.fed_tokens], 1))


def _time(model: Any, tokens: Tokens, steps: int, progress: Progress) -> dict[str, Any]:
    seconds: dict[str, list[float]] = {"prefill": [], "decode": []}

    def timed(phase: str, ids: Tensor, cache: Any) -> Any:
        start = _synchronised_clock(model.device)
        output = model(ids, cache=cache, use_cache=True, logits_to_keep=1)
        seconds[phase].append(_synchronised_clock(model.device) - start)
        return output

    progress("warming up on {} x {:,} tokens".format(*tokens.prompt.shape))
    logits = logits_of(model, tokens)
    output: Any = None
    progress("timing prefill")
    while sum(seconds["prefill"]) < _ENOUGH_SECONDS and len(seconds["prefill"]) < _MOST_PREFILLS:
        del output  # Two caches at once would count towards the peak.
        output = timed("prefill", tokens.prompt, None)
    progress(f"timing {steps} decode steps")
    for token in tokens.fed[:, :steps].split(1, 1):
        output = timed("decode", token, output.cache)
    medians = {f"{phase}_s": statistics.median(times) for phase, times in seconds.items()}
    return {**medians, "logits": logits}


def logits_of(model: Any, tokens: Tokens) -> Logits:
    output = model(tokens.prompt, use_cache=True, logits_to_keep=_COMPARED_TOKENS)
    prefill, steps = output.logits, []
    for token in tokens.fed.split(1, 1):
        output = model(token, cache=output.cache, use_cache=True)
        steps.append(output.logits)
    return _by_phase(prefill, torch.cat(steps, 1))


def _by_phase(prefill: Tensor, decode: Tensor) -> Logits:
    return {"prefill": prefill.float().cpu().numpy(), "decode": decode.float().cpu().numpy()}


def run_in_float32(model: Any, tokens: Tokens) -> Exact:
    """What the same 16-bit weights give when nothing else is rounded to 16 bits."""
    ids, steps, cache = torch.cat(tokens, 1), tokens.fed.shape[1], None
    kept, names = _COMPARED_TOKENS + steps, [name for name, _ in model.named_modules()]
    has_indexer = any("indexer" in name for name in names)
    # Stock's indexers form every score, so in one pass this would need twice the memory of the 16-bit run.
    size = max(_INDEXED_AT_ONCE, kept) if has_indexer else ids.shape[1]
    with _weights_read_as_float32(model):
        for end in reversed(range(ids.shape[1], 0, -size)):
            part = ids[:, max(end - size, 0) : end]
            output = model(part, cache=cache, use_cache=has_indexer, logits_to_keep=kept)
            logits, cache = output.logits, output.cache
    makes_choices = has_indexer or any("expert" in name for name in names)
    return Exact(_by_phase(logits[:, :-steps], logits[:, -steps:]), makes_choices)


class _Widen(nn.Module):
    def forward(self, weight: Tensor) -> Tensor:
        return weight.float()


@contextmanager
def _weights_read_as_float32(model: nn.Module) -> Iterator[None]:
    """Widens each weight only while it is used, because a float32 copy of the model may not fit."""
    narrow = [
        (module, name)
        for module in model.modules()
        for name, tensor in chain(module.named_parameters(recurse=False), module.named_buffers(recurse=False))
        if tensor.dtype in (torch.bfloat16, torch.float16)
    ]
    for module, name in narrow:
        parametrize.register_parametrization(module, name, _Widen(), unsafe=True)
    yield
    for module, name in narrow:
        parametrize.remove_parametrizations(module, name, leave_parametrized=False)


def _synchronised_clock(device: torch.device) -> float:
    if device.type == "cuda":
        torch.cuda.synchronize(device)
    return time.perf_counter()


def _patch(model: Any) -> None:
    try:
        patch(model)
    except ValueError as error:
        raise CommandError(str(error)) from error
    layers = [layer for layer in patch_report(model) if layer.kind in LAYER_KINDS]
    if layers and not any(layer.patched for layer in layers):
        raise CommandError(f"no attention layer of this model can run on the kernels: {layers[0].reason}")


def _describe_cpu() -> str:
    # Through PyTorch, so that the stock run's memory holds nothing of our compiler.
    return f"CPU with {torch.backends.cpu.get_cpu_capability()}"
