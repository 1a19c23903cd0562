"""Times the hybrid cache: the first token behind a shared prefix, and the host's work for a decode batch."""

import argparse
import json
from contextlib import suppress
from statistics import median
from time import perf_counter

import torch
from tables import this_machine

from hybridattn.cache import HybridCache
from hybridattn.nn import KimiDeltaAttention, MultiHeadLatentAttention

VOCABULARY, PAGE_SIZE, SEQUENCES = 1024, 64, 64


class Model(torch.nn.Module):
    """One group of Kimi Linear's attention layers: three of KDA and one of MLA, with no MLP between them."""

    def __init__(self, hidden_size, heads):
        super().__init__()
        self.embedding = torch.nn.Embedding(VOCABULARY, hidden_size)
        self.layers = torch.nn.ModuleList(KimiDeltaAttention(hidden_size, heads=heads) for _ in range(3))
        self.layers.append(MultiHeadLatentAttention(hidden_size, heads=heads, rope=None))
        self.head = torch.nn.Linear(hidden_size, VOCABULARY)

    def forward(self, batch):
        x = self.embedding(batch.tokens)
        for index, layer in enumerate(self.layers):
            x = x + layer(x, cache=batch.layer(index))
        return self.head(x[0, batch.last_tokens]).argmax(-1).tolist()

    def cache(self, **options):
        specs, dtype = [layer.cache_spec for layer in self.layers], self.head.weight.dtype
        return HybridCache(specs, page_size=PAGE_SIZE, dtype=dtype, **options)


def random_tokens(count):
    return torch.randint(VOCABULARY, (count,)).tolist()


def prefill(model, cache, prompt, chunk=2048):
    """Returns the new sequence, and how many of its tokens were reused."""
    sequence = cache.add(prompt)
    reused = cache.length(sequence)
    for start in range(reused, len(prompt), chunk):
        with cache.step({sequence: prompt[start : start + chunk]}) as batch:
            model(batch)
    return sequence, reused


def time_first_tokens(model, prefix_length, question_length, repeats):
    """Two requests ask different questions behind one prefix. The first finds nothing cached."""
    pages = (prefix_length + 2 * question_length) // PAGE_SIZE + 2
    cache = model.cache(pages=pages, max_sequences=1, checkpoints=8)
    seconds = {"cold": [], "warm": []}
    # The first round is short and untimed. It loads the kernels.
    for length in [min(prefix_length, 1024), *[prefix_length] * repeats]:
        prefix = random_tokens(length)
        for times in seconds.values():
            prompt = prefix + random_tokens(question_length)
            start = perf_counter()
            sequence, reused = prefill(model, cache, prompt)
            times.append(perf_counter() - start)
            cache.free(sequence)
    cold, warm = (median(times[1:]) for times in seconds.values())
    return {"cold_s": cold, "warm_s": warm, "reused_tokens": reused, "speedup": cold / warm}


def time_decode_batches(model, context, steps=2 * PAGE_SIZE):
    """Times each batch twice: just after the model, which empties a CPU's caches, and then on warm ones."""
    cache = model.cache(pages=context // PAGE_SIZE + 4 * SEQUENCES, max_sequences=SEQUENCES)
    first, _ = prefill(model, cache, random_tokens(context))
    sequences = [first, *(cache.fork(first) for _ in range(SEQUENCES - 1))]
    # With these lengths, one sequence fills a page in every step.
    with cache.step({sequence: random_tokens(n + 1) for n, sequence in enumerate(sequences)}) as batch:
        latest = model(batch)
    after_model, preparing, committing = [], [], []
    for _ in range(steps):
        tokens = {sequence: [token] for sequence, token in zip(sequences, latest)}
        start = perf_counter()
        with suppress(InterruptedError), cache.step(tokens):
            after_model.append(perf_counter() - start)
            raise InterruptedError  # undoes the step
        start = perf_counter()
        with cache.step(tokens) as batch:
            preparing.append(perf_counter() - start)
            latest = model(batch)
            start = perf_counter()
        committing.append(perf_counter() - start)
    return {
        "prepare_us": 1e6 * median(preparing),
        "prepare_after_model_us": 1e6 * median(after_model),
        "commit_after_model_us": 1e6 * median(committing),
    }


@torch.inference_mode()
def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--prefix", type=int, default=8192, help="tokens that the requests share")
    parser.add_argument("--question", type=int, default=100, help="tokens behind the prefix")
    parser.add_argument("--hidden-size", type=int, default=2304)
    parser.add_argument("--heads", type=int, default=32)
    parser.add_argument("--dtype", choices=["float32", "bfloat16", "float16"], default="float32")
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument("--json", action="store_true", help="print one JSON object")
    options = parser.parse_args()
    torch.manual_seed(0)
    dtype = getattr(torch, options.dtype)

    model = Model(options.hidden_size, options.heads).to(dtype)
    first = time_first_tokens(model, options.prefix, options.question, options.repeats)
    # Preparing a batch does not depend on the layers' widths.
    decode = time_decode_batches(Model(128, 1).to(dtype), options.prefix)
    if options.json:
        settings = {**vars(options), **this_machine()}
        print(json.dumps({"settings": settings, "first_token": first, "decode_batch": decode}, indent=2))
        return
    print(
        f"first token behind {options.prefix} shared tokens: {first['cold_s']:.2f} s cold, "
        f"{first['warm_s']:.3f} s with {first['reused_tokens']} reused, {first['speedup']:.1f}x sooner"
    )
    print(
        f"decode batch of {SEQUENCES} sequences: {decode['prepare_us']:.0f} us to prepare; just after the "
        f"model, {decode['prepare_after_model_us']:.0f} us, "
        f"and {decode['commit_after_model_us']:.0f} us to commit"
    )


if __name__ == "__main__":
    main()
