"""Requests, their packing into a ragged call, and the float64 answer."""

from dataclasses import dataclass, replace

import jax.numpy as jnp
import numpy as np
import torch

import hybridattn
from hybridattn.jax import prefill_write_and_attend_ragged
from hybridattn.testing import accuracy

RANK, ROPE, WIDTH, PADDED_WIDTH = 512, 64, 576, 640
HEADS, PAGE_SIZE, SCALE = 8, 128, 192**-0.5
KEYWORDS = {"kv_lora_rank": RANK, "page_size": PAGE_SIZE, "sm_scale": SCALE, "interpret": True}
# Most calls are padded to these sizes, as a server's would be, and so share one compiled program.
POOL_PAGES, MAX_REQUESTS, MAX_UNITS, TOKEN_BUCKET = 24, 8, 4, 640


def normal(rng, *shape, dtype=np.float32):
    return rng.standard_normal(shape, np.float32).astype(dtype)


def as_float64(array):
    return torch.from_numpy(np.asarray(array).astype(np.float64))


def reference(q, kv, indices, positions, *, read_block, rank=RANK, scale=SCALE):
    """Takes `[B,T,...]` queries and a flat cache."""
    indices, positions = (torch.from_numpy(np.array(array, np.int64)) for array in (indices, positions))
    out = hybridattn.sparse_mla(
        as_float64(q),
        as_float64(kv),
        indices,
        scale=scale,
        block_size=read_block,
        value_dim=rank,
        positions=positions,
    )
    return out.numpy()


def assert_close(actual, expected):
    assert actual.dtype == np.float32
    np.testing.assert_allclose(actual, expected, rtol=0, atol=1e-4, equal_nan=False)
    assert relative_error(actual, expected) <= 1e-5


def relative_error(actual, expected):
    return accuracy.relative_error(as_float64(actual), as_float64(expected))


@dataclass(frozen=True)
class Request:
    """A sequence, of which one call brings the tokens `start:stop`."""

    q: np.ndarray
    rows: np.ndarray
    units: np.ndarray
    start: int
    stop: int

    @classmethod
    def random(cls, length, *, seed, dtype=np.float32):
        """Units come in any order, with holes, repeats and pages that the query cannot see."""
        rng = np.random.default_rng(seed)
        units = rng.integers(-1, -(-length // PAGE_SIZE), (length, MAX_UNITS))
        q, rows = normal(rng, length, HEADS, WIDTH, dtype=dtype), normal(rng, length, WIDTH, dtype=dtype)
        return cls(q, rows, units, 0, length)

    def chunk(self, start, stop):
        return replace(self, start=start, stop=stop)

    def expected(self):
        new, positions = slice(self.start, self.stop), np.arange(self.start, self.stop)
        batch = (array[None] for array in (self.q[new], self.rows, self.units[new], positions))
        return reference(*batch, read_block=PAGE_SIZE)[0]


def unused_cache(packing=2, dtype=np.float32):
    return jnp.full((POOL_PAGES, PAGE_SIZE // packing, packing, PADDED_WIDTH), np.nan, dtype)


def padded(array, length, fill):
    return np.concatenate([array, np.full((length - len(array), *array.shape[1:]), fill, array.dtype)])


def pack(requests, *, page_seed=0, gap=0, bucket=TOKEN_BUCKET):
    """A ragged call's array arguments, with shuffled pages and `gap` padding tokens after each request."""
    pages = [-(-len(request.rows) // PAGE_SIZE) for request in requests]
    cu_pages = np.r_[0, np.cumsum(pages)]
    page_indices = np.random.default_rng(page_seed).permutation(POOL_PAGES)
    fills = {"q": np.nan, "rows": np.nan, "topk_pages": -1, "positions": 0, "loc": -1}
    parts = {name: [] for name in fills}
    for request, first_page in zip(requests, cu_pages):
        positions = np.arange(request.start, request.stop)
        loc = page_indices[first_page + positions // PAGE_SIZE] * PAGE_SIZE + positions % PAGE_SIZE
        values = request.q[positions], request.rows[positions], request.units[positions], positions, loc
        for name, value in zip(fills, values):
            parts[name].append(padded(value, len(positions) + gap, fills[name]))

    cu_q_lens = np.r_[0, np.cumsum([len(part) for part in parts["loc"]])]
    tokens = -(-cu_q_lens[-1] // bucket) * bucket
    arguments = {name: padded(np.concatenate(parts[name]), tokens, fills[name]) for name in fills}
    q, rows = arguments.pop("q"), arguments.pop("rows")
    return arguments | {
        "ql": q[..., :RANK],
        "qpe": q[..., RANK:],
        "kvc": rows[:, :RANK],
        "kpe": rows[:, RANK:],
        "seq_lens": padded(np.array([request.stop for request in requests]), MAX_REQUESTS, 0),
        "cu_q_lens": padded(cu_q_lens, MAX_REQUESTS + 1, cu_q_lens[-1]),
        "cu_kv_lens": padded(cu_pages, MAX_REQUESTS + 1, cu_pages[-1]) * PAGE_SIZE,
        "page_indices": page_indices,
    }


def without_tables(arguments):
    """The arguments of the plain call."""
    tables = ("seq_lens", "cu_q_lens", "cu_kv_lens", "page_indices")
    return {name: value for name, value in arguments.items() if name not in tables}


def run(arguments, cache=None):
    cache = unused_cache() if cache is None else cache
    out, cache = prefill_write_and_attend_ragged(**arguments, cache=cache, **KEYWORDS)
    return np.asarray(out), cache


def serve(requests, cache=None, **layout):
    """Each request's outputs, and the new cache."""
    arguments = pack(requests, **layout)
    out, cache = run(arguments, cache)
    starts = arguments["cu_q_lens"]
    return [out[at : at + request.stop - request.start] for request, at in zip(requests, starts)], cache
