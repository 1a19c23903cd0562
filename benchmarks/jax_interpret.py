"""Times one ragged prefill of 3,000 tokens under `interpret=True` on the CPU, compilation included.

python benchmarks/jax_interpret.py
"""

import time

import jax
import numpy as np

from hybridattn.jax import prefill_write_and_attend_ragged

LENGTHS = np.array([512, 512, 512, 512, 384, 310, 129, 128, 1])
HEADS, RANK, ROPE, PAGE_SIZE, PACKING = 8, 512, 64, 128, 2


def main() -> None:
    rng = np.random.default_rng(0)
    tokens, pages = LENGTHS.sum(), -(-LENGTHS // PAGE_SIZE)
    cu_q_lens, cu_pages = np.r_[0, LENGTHS.cumsum()], np.r_[0, pages.cumsum()]
    page_indices = rng.permutation(pages.sum())
    positions = np.concatenate([np.arange(length) for length in LENGTHS])
    page_of_token = page_indices[np.repeat(cu_pages[:-1], LENGTHS) + positions // PAGE_SIZE]
    loc = page_of_token * PAGE_SIZE + positions % PAGE_SIZE
    every_page = np.tile(np.arange(pages.max()), (tokens, 1))
    shapes = [(HEADS, RANK), (HEADS, ROPE), (RANK,), (ROPE,)]
    new = [rng.standard_normal((tokens, *shape), np.float32) for shape in shapes]
    cache = np.zeros((pages.sum(), PAGE_SIZE // PACKING, PACKING, 640), np.float32)
    tables = LENGTHS, cu_q_lens, cu_pages * PAGE_SIZE, page_indices
    keywords = {"kv_lora_rank": RANK, "page_size": PAGE_SIZE, "sm_scale": 192**-0.5, "interpret": True}

    for label in ("first call, with compilation", "second call"):
        start = time.perf_counter()
        jax.block_until_ready(
            prefill_write_and_attend_ragged(*new, cache, every_page, positions, loc, *tables, **keywords)
        )
        print(f"{tokens} tokens interpreted, {label}: {time.perf_counter() - start:.2f} s")


if __name__ == "__main__":
    main()
