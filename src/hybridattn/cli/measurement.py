"""Times one model, stock or patched, in the current process."""

import statistics
import time
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch
import transformers
from torch import Tensor

from hybridattn.cli.isolation import memory_bytes
from hybridattn.cli.job import CommandError, Job, Progress
from hybridattn.cli.loading import choose_device, choose_dtype, load_model
from hybridattn.hf import patch, patch_report

# The logits of this many of the prompt's last tokens are compared.
_COMPARED_TOKENS = 32
# Short prompts are timed several times.
_ENOUGH_SECONDS = 1.0
_MOST_PREFILLS = 15

# Given the model and "prefill" or "decode", makes a context around each timed call.
Observer = Callable[[Any, str], AbstractContextManager[Any]]


@torch.no_grad()
def measure(
    job: Job, patched: bool, progress: Progress, *, observer: Observer = lambda *_: nullcontext()
) -> dict[str, Any]:
    """Returns median times, peak memory and logits. Decode feeds fixed tokens, so runs stay comparable."""
    transformers.logging.set_verbosity_error()
    device = choose_device(job.device)
    dtype = choose_dtype(job.dtype, device)
    progress("loading the model")
    model = load_model(job.model, dtype, device)
    if patched:
        _patch(model)
    vocabulary = model.get_input_embeddings().num_embeddings
    generator = torch.Generator().manual_seed(0)
    ids = torch.randint(vocabulary, (job.batch, job.tokens + job.steps), generator=generator).to(device)
    prompt, continuation = ids[:, : job.tokens], ids[:, job.tokens :].split(1, 1)
    seconds: dict[str, list[float]] = {"prefill": [], "decode": []}

    def timed(phase: str, ids: Tensor, cache: Any) -> Any:
        with observer(model, phase):
            start = synchronised_clock(device)
            output = model(ids, cache=cache, use_cache=True, logits_to_keep=1)
            seconds[phase].append(synchronised_clock(device) - start)
        return output

    progress(f"warming up on {job.batch} x {job.tokens:,} tokens")
    output = model(prompt, use_cache=True, logits_to_keep=_COMPARED_TOKENS)
    logits = {"prefill": output.logits, "decode": []}
    model(continuation[0], cache=output.cache, use_cache=True)
    progress("timing prefill")
    while sum(seconds["prefill"]) < _ENOUGH_SECONDS and len(seconds["prefill"]) < _MOST_PREFILLS:
        del output  # Two caches at once would count towards the peak.
        output = timed("prefill", prompt, None)
    progress(f"timing {job.steps} decode steps")
    for token in continuation:
        output = timed("decode", token, output.cache)
        logits["decode"].append(output.logits)
    logits["decode"] = torch.cat(logits["decode"], 1)

    on_gpu = device.type == "cuda"
    return {
        "prefill_s": statistics.median(seconds["prefill"]),
        "decode_s": statistics.median(seconds["decode"]),
        "peak_bytes": torch.cuda.max_memory_allocated(device) if on_gpu else memory_bytes("self", "VmHWM"),
        "logits": {phase: values.float().cpu().numpy() for phase, values in logits.items()},
        "setup": {
            "dtype": str(dtype).removeprefix("torch."),
            "hardware": torch.cuda.get_device_name(device) if on_gpu else _describe_cpu(),
            "threads": torch.get_num_threads(),
            "parameters": model.num_parameters(),
            "torch": str(torch.__version__),
            "transformers": transformers.__version__,
            "layers": [layer._asdict() for layer in patch_report(model)],
        },
    }


def synchronised_clock(device: torch.device) -> float:
    if device.type == "cuda":
        torch.cuda.synchronize(device)
    return time.perf_counter()


def _patch(model: Any) -> None:
    try:
        patch(model)
    except ValueError as error:
        raise CommandError(str(error)) from error
    layers = patch_report(model)
    if not any(layer.patched for layer in layers):
        raise CommandError(f"no layer of this model can run on the kernels: {layers[0].reason}")


def _describe_cpu() -> str:
    # Through PyTorch, so that the stock run's memory holds nothing of our compiler.
    return f"CPU with {torch.backends.cpu.get_cpu_capability()}"
