"""vLLM's tokens a second with the plug-in, and the share of a decode step that the adapter itself takes.

    make test-vllm    # builds the environment
    .venv-vllm/bin/python benchmarks/vllm_engine.py [--models kimi_linear] [--checkpoint FOLDER]

The models have two layers, 2048 wide with 16 heads and random weights, and run eagerly in float32.
The adapter's time is that of its layers and metadata builders, less the mixers and vLLM's modules that they
call. The timers' own cost is counted against it. On this host vLLM prepares and samples a step in Triton's
interpreter, which is slow, so the share of the model's forward pass alone is given too.
A run without options is saved for the docs.
"""

import argparse
import json
import sys
import tempfile
import time
from collections import Counter
from pathlib import Path
from unittest.mock import patch

sys.path.insert(0, str(Path(__file__).parents[1] / "tests" / "vllm_host"))

from host import engine  # isort: skip

import checkpoints
import torch
import transformers
from comparison import errors, generate
from tables import save_parts, this_machine

MODELS = ["deepseek_v3", "deepseek_v32", "kimi_linear", "qwen3_5"]
SIZES = {"hidden_size": 2048, "intermediate_size": 2048, "num_attention_heads": 16, "initializer_range": 0.02}
OWN_SIZES = {
    "deepseek_v3": {"num_key_value_heads": 16, "q_lora_rank": None},
    "deepseek_v32": {"num_key_value_heads": 16, "q_lora_rank": 512, "index_topk": 64},
    "kimi_linear": {"num_key_value_heads": 16, "linear_num_heads": 16},
    "qwen3_5": {"linear_num_key_heads": 16, "linear_num_value_heads": 16},
}


class Clock:
    """Charges the time in a timed call to its account, apart from the timed calls inside it."""

    def __init__(self):
        self.seconds, self.accounts = Counter(), ["engine"]

    def time(self, owner, name, account):
        function = getattr(owner, name)

        def timed(*args, **options):
            self.accounts.append(account)
            start = time.perf_counter()
            result = function(*args, **options)
            spent = time.perf_counter() - start
            self.seconds[self.accounts.pop()] += spent
            self.seconds[self.accounts[-1]] -= spent
            return result

        patch.object(owner, name, timed).start()


def instrument(model):
    from hybridattn.vllm import delta, grouped, latent, steps

    clock = Clock()
    mixers = (
        (delta, "delta_mixer"),
        (latent, "latent_mixer"),
        (latent, "select_keys"),
        (grouped, "grouped_mixer"),
    )
    for module, mixer in mixers:
        clock.time(module, mixer, "mixers")
    for builder in (steps.RowStepBuilder, steps.PoolStepBuilder):
        clock.time(builder, "build", "adapter")
    clock.time(grouped.GroupedAttention, "forward", "adapter")
    for module in model.modules():
        is_ours = isinstance(module, latent.Latent | delta.KimiDelta | delta.QwenDelta)
        clock.time(module, "forward", "adapter" if is_ours else "model")
    return clock


def timed_steps(llm, prompts, new_tokens, before_decoding=lambda: None):
    """The seconds of the step that reads the prompts, and of all the decode steps."""
    from vllm import SamplingParams

    options = SamplingParams(temperature=0, max_tokens=new_tokens + 1, ignore_eos=True, detokenize=False)
    for n, prompt in enumerate(prompts):
        llm.llm_engine.add_request(str(n), {"prompt_token_ids": prompt}, options)
    start = time.perf_counter()
    llm.llm_engine.step()
    prefill = time.perf_counter() - start
    before_decoding()
    start = time.perf_counter()
    for _ in range(new_tokens):
        llm.llm_engine.step()
    decode = time.perf_counter() - start
    assert not llm.llm_engine.has_unfinished_requests()
    return prefill, decode


def measure(name, folder, reference, arguments):
    prompts = torch.randint(2, checkpoints.VOCAB, (arguments.batch, arguments.prompt)).tolist()
    tokens, steps = arguments.batch * arguments.prompt, arguments.steps
    options = {"max_num_batched_tokens": max(tokens, 1024), "max_num_seqs": arguments.batch}
    with engine(
        folder, enforce_eager=True, enable_prefix_caching=False, kv_cache_memory_bytes=1 << 30, **options
    ) as llm:
        error = errors(reference, generate(llm, prompts[:1], 4)).median().item()
        if not error < 1e-3:
            raise SystemExit(f"{name}: log-probabilities differ from those of transformers by {error:.1e}")
        prefill, decode = timed_steps(llm, prompts, steps)
        (clock,) = llm.apply_model(instrument)
        _, whole = timed_steps(llm, prompts, steps, clock.seconds.clear)
        patch.stopall()
    seconds = clock.seconds
    forward = seconds["adapter"] + seconds["mixers"] + seconds["model"]
    return {
        "model": name,
        "batch": arguments.batch,
        "prefill_tokens_a_second": round(tokens / prefill),
        "decode_tokens_a_second": round(arguments.batch * steps / decode, 1),
        "forward_ms": round(1e3 * forward / steps, 2),
        "adapter_percent_of_step": round(100 * seconds["adapter"] / whole, 2),
        "adapter_percent_of_forward": round(100 * seconds["adapter"] / forward, 2),
        "error": float(f"{error:.1e}"),
    }


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--models", nargs="*", choices=MODELS, default=MODELS)
    parser.add_argument("--checkpoint", type=Path, help="a saved model to measure as well")
    parser.add_argument("--batch", type=int, default=4)
    parser.add_argument("--prompt", type=int, default=128)
    parser.add_argument("--steps", type=int, default=12)
    arguments, rows = parser.parse_args(), []
    for name in arguments.models:
        with tempfile.TemporaryDirectory() as folder:
            reference = checkpoints.save(name, Path(folder), **SIZES, **OWN_SIZES[name])
            rows.append(measure(name, folder, reference, arguments))
    if folder := arguments.checkpoint:
        reference = transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)
        rows.append(measure(folder.name, folder, reference, arguments))
    for row in rows:  # after all of vLLM's logs
        print(json.dumps(row))
    if not sys.argv[1:]:
        save_parts("vllm.json", {row["model"]: row | this_machine() for row in rows})


if __name__ == "__main__":
    main()
