"""A CPU decode step on a pool stored as [V,K], as vLLM stores it, beside one on our own [K,V]."""

import argparse
import statistics
import time

import torch

import hybridattn
from hybridattn.testing.inputs import pool_inputs


def seconds(inputs):
    hybridattn.kda_update(**inputs)  # Each pool gets its turn in the caches.
    start = time.perf_counter()
    for _ in range(3):
        hybridattn.kda_update(**inputs)
    return (time.perf_counter() - start) / 3


def compare(batch, tokens, rounds):
    sizes = {"heads": 32, "group": 1, "key_dim": 128, "value_dim": 128, "dtype": torch.bfloat16}
    own = pool_inputs("kda_update", (batch, tokens), list(range(batch)), pool_size=batch, **sizes)
    transposed = {**own, "states": own["states"].mT.contiguous().mT}
    same_output = hybridattn.kda_update(**own).equal(hybridattn.kda_update(**transposed))
    if not (same_output and own["states"].equal(transposed["states"])):
        raise SystemExit("the two layouts give different results")
    pairs = [(seconds(own), seconds(transposed)) for _ in range(rounds)]
    own_time, other_time = (1e6 * statistics.median(times) for times in zip(*pairs))
    times = f"[K,V] {own_time:7.1f} us, [V,K] {other_time:7.1f} us"
    print(f"{batch:3} x {tokens} tokens: {times}, {other_time / own_time:.2f}x")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--batches", type=int, nargs="+", default=[1, 8, 64])
    parser.add_argument("--rounds", type=int, default=100)
    arguments = parser.parse_args()
    for batch in arguments.batches:
        for tokens in (1, 4):
            compare(batch, tokens, arguments.rounds)
