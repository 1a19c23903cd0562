"""Bad calls are refused by name, and leave the cache as it was."""

import subprocess
import sys
from functools import partial

import jax
import numpy as np
import pytest
from jax_batches import KEYWORDS, Request, pack, unused_cache

from hybridattn.jax import (
    flat_to_paged_cache,
    prefill_write_and_attend_ragged,
    sparse_mla_attention,
    units_to_token_ids,
)
from hybridattn.jax.tiling import MAX_READS

floats, integers = partial(np.zeros, dtype=np.float32), partial(np.zeros, dtype=np.int32)

FLAT = {
    "q": floats((1, 3, 2, 576)),
    "kv": floats((1, 8, 576)),
    "indices": integers((1, 3, 2)),
    "positions": integers((1, 3)),
    "sm_scale": 0.1,
    "interpret": True,
}
PAGED = {"kv": floats((2, 4, 2, 640)), "page_table": integers((1, 2))}
RAGGED = {
    "kv": PAGED["kv"],
    "q_seq_id": integers(3),
    "seq_lens": integers(1),
    "cu_kv_lens": integers(2),
    "page_indices": integers(2),
}


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"q": floats((3, 2, 576))}, r"q must have shape \[B, T, H, D\], not \[3, 2, 576\]"),
        ({"q": FLAT["q"].astype(np.float16)}, "q must be float32 or bfloat16, not float16"),
        ({"kv": floats((2, 8, 576))}, "kv .*must have shape"),
        ({"kv": PAGED["kv"]}, "kv without page_table"),
        ({"kv": floats((1, 8, 512))}, "kv must have rows of width 576 or 640"),
        ({"indices": floats((1, 3, 2))}, "indices must hold integers"),
        ({"indices": integers((1, 4, 2))}, "indices must have shape"),
        ({"indices": integers((1, 3, MAX_READS + 1))}, "indices .*scalar memory"),
        ({"positions": None}, "positions must be an array"),
        ({"kv_lora_rank": 577}, "kv_lora_rank .*exceeds"),
        ({"read_block": 0}, "read_block must be between"),
        ({"block_units": 1.5}, "block_units must be a Python int"),
        ({"sm_scale": floats(2)}, "sm_scale must have shape"),
        ({"interpret": "yes"}, "interpret must be a bool"),
        ({"seq_len": 1.0}, "seq_len must hold integers"),
        ({"seq_lens": integers(2)}, "seq_lens must have shape"),
        (PAGED | {"read_block": 3}, r"read_block \(3\) must divide page_size \(8\)"),
        (PAGED | {"page_size": 4}, "page_size is 4, but the pages of kv hold 8 rows"),
        (PAGED | {"kv": floats((2, 2, 4, 640))}, "kv must have a packing"),
        (PAGED | {"page_table": integers((2, 1))}, "page_table must have shape"),
        (RAGGED | {"cu_kv_lens": None}, "also needs cu_kv_lens"),
        (RAGGED | {"q_seq_id": integers(4)}, "q_seq_id must have shape"),
        (RAGGED | {"q": floats((2, 3, 2, 576))}, r"q must have shape \[1, T"),
        (RAGGED | PAGED, "page_table cannot be given with"),
    ],
)
def test_attention_refuses(change, message):
    with pytest.raises((TypeError, ValueError), match=message):
        sparse_mla_attention(**FLAT | change)


@pytest.mark.parametrize(
    "change",
    [
        {"ql": floats((4, 512))},
        {"qpe": floats((4, 7, 64))},
        {"kvc": floats((5, 512))},
        {"kpe": floats((4, 32))},
        {"topk_pages": integers(4)},
        {"positions": floats(4)},
        {"loc": integers(3)},
        {"seq_lens": integers((8, 1))},
        {"cu_q_lens": integers(8)},
        {"cu_kv_lens": integers(8)},
        {"page_indices": integers((2, 12))},
        {"kv_lora_rank": 256},
        {"page_size": 64},
        {"read_block": 48},
    ],
    ids=lambda change: next(iter(change)),
)
def test_prefill_refuses_and_keeps_a_donated_cache(change):
    arguments = pack([Request.random(4, seed=0)], bucket=1) | KEYWORDS | change
    cache = unused_cache()
    step = jax.jit(lambda cache: prefill_write_and_attend_ragged(**arguments, cache=cache), donate_argnums=0)
    with pytest.raises((TypeError, ValueError), match=f"^{next(iter(change))} "):
        step(cache)
    assert np.isnan(cache).all()


def test_a_traced_option_is_told_to_be_static():
    with pytest.raises(TypeError, match=r"read_block .*static_argnames"):
        jax.jit(units_to_token_ids)(integers(2), 4)


@pytest.mark.parametrize(("page_size", "packing"), [(3, 2), (8, 4)])
def test_flat_to_paged_cache_refuses_a_packing(page_size, packing):
    with pytest.raises(ValueError, match="kv_packing must be 1 or 2 and divide page_size"):
        flat_to_paged_cache(FLAT["kv"], page_size, packing)


@pytest.mark.parametrize("wrap", [lambda call: call, jax.jit], ids=["eager", "jit"])
def test_without_a_tpu_the_error_says_what_to_do(wrap):
    with jax.default_device(jax.devices("cpu")[0]), pytest.raises(RuntimeError, match="Pass interpret=True"):
        wrap(partial(sparse_mla_attention, **FLAT | {"interpret": False}))()


def test_import_does_not_load_torch():
    code = "import sys, hybridattn.jax; print('torch' in sys.modules)"
    assert subprocess.check_output([sys.executable, "-c", code], text=True).strip() == "False"
