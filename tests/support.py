"""What the test files share: back ends, comparisons against float64, and input makers.

Input makers return keyword arguments for an op. Whatever an op must not read is filled with NaN.
"""

import os
import runpy
from functools import partial
from itertools import accumulate
from pathlib import Path

import torch
from torch.nn.functional import normalize, softplus
from torch.utils._pytree import tree_leaves, tree_map_only

import hybridattn

# Read from this tree, so that the suite can also judge another release that is first on PYTHONPATH.
_ACCURACY = runpy.run_path(str(Path(__file__).parents[1] / "src/hybridattn/ops/common/accuracy.py"))
relative_error, worst_error = _ACCURACY["relative_error"], _ACCURACY["worst_error"]
WORST_FACTOR = 6

IN_INTERPRETER = os.environ.get("TRITON_INTERPRET") == "1"
DTYPES = (torch.float32, torch.bfloat16, torch.float16)
TOLERANCE = {torch.float64: 1e-12, torch.float32: 1e-5, torch.bfloat16: 6e-3, torch.float16: 6e-3}
GRADIENT_TOLERANCE = {torch.float32: 1e-4, torch.bfloat16: 1.2e-2, torch.float16: 6e-3}
VIEWS = ("padded", "stepped", "reversed axes")
TOKEN_INPUTS = {"q", "k", "v", "g", "beta", "x"}
# The argument that each in-place op writes.
POOLS = {"kda_update": "states", "causal_conv1d_update": "histories"}
WRITTEN = {**POOLS, "write_cache": "cache"}


def device_of(backend):
    return "cuda" if backend == "triton" and torch.cuda.is_available() else "cpu"


def interpreted(backend):
    """Whether kernels run slowly on the CPU: in Triton's interpreter, or in the simulator."""
    return backend == "triton" and not torch.cuda.is_available()


def dtypes_of(backend):
    # Triton's interpreter multiplies bfloat16 matrices wrongly.
    return (torch.float32, torch.float16) if backend == "triton" and IN_INTERPRETER else DTYPES


def assert_close(actual, expected, tolerance=None, *, floor=0.0, name="result"):
    """Bounds the RMS error and the worst element of a tensor, or of each in a tuple; by default as promised.

    `floor` is for results that may cancel to almost nothing: it is the size of the terms that cancel.
    """
    if not isinstance(actual, torch.Tensor):
        for index, (part, wanted) in enumerate(zip(actual, expected, strict=True)):
            assert_close(part, wanted, tolerance, floor=floor, name=f"{name}[{index}]")
        return
    if not isinstance(expected, torch.Tensor):
        expected = torch.tensor(expected, dtype=torch.float64, device=actual.device).expand(actual.shape)
    assert actual.shape == expected.shape, f"{name} has shape {actual.shape}, not {expected.shape}"
    tolerance = TOLERANCE[actual.dtype] if tolerance is None else tolerance
    error = relative_error(actual, expected, floor)
    assert error <= tolerance, (
        f"{name}: relative error {error:.3g} > {tolerance:g}; {_worst(actual, expected)}"
    )
    error, bound = worst_error(actual, expected, floor), WORST_FACTOR * tolerance
    assert error <= bound, f"{name}: an element is off by {error:.3g} > {bound:g}; {_worst(actual, expected)}"


def _worst(actual, expected):
    gap = torch.where(actual == expected, 0, (actual.double() - expected).abs()).nan_to_num(torch.inf)
    at = tuple(int(index) for index in torch.unravel_index(gap.argmax(), gap.shape))
    return f"worst at {at} of {tuple(gap.shape)}: {actual[at].item()} against {expected[at].item()}"


def assert_same_bits(actual, expected, *, name="result"):
    """Compares tensors, or nests of them, byte for byte, so that NaN equals itself."""
    for index, (part, wanted) in enumerate(zip(tensors_in(actual), tensors_in(expected), strict=True)):
        assert (part.shape, part.dtype) == (wanted.shape, wanted.dtype), f"{name}[{index}]"
        assert torch.equal(_bytes(part), _bytes(wanted)), f"{name}[{index}] differs; {_worst(part, wanted)}"


def _bytes(tensor):
    return tensor.new_empty(tensor.numel()).copy_(tensor.detach().flatten()).view(torch.uint8)


def tensors_in(nest):
    return [leaf for leaf in tree_leaves(nest) if isinstance(leaf, torch.Tensor)]


def map_tensors(function, nest):
    return tree_map_only(torch.Tensor, function, nest)


def copy_of(nest):
    return map_tensors(lambda x: x.detach().clone(), nest)


def widen(nest):
    return map_tensors(
        lambda x: x.detach().to(torch.float64, copy=True) if x.is_floating_point() else x, nest
    )


def differentiable(nest):
    return map_tensors(lambda x: x.detach().requires_grad_(x.is_floating_point()), nest)


def exact(name, inputs):
    """The op's result in float64, on copies of the same rounded inputs."""
    return getattr(hybridattn, name)(**widen(inputs), backend="reference")


def gradients(op, inputs, result_gradients):
    """The gradient of each float tensor in `inputs`, by name. Results with a None gradient stay unused."""
    inputs = differentiable(inputs)
    used = [
        (x, grad.to(x.dtype))
        for x, grad in zip(tensors_in(op(**inputs)), result_gradients)
        if grad is not None
    ]
    leaves = {
        f"{name}[{index}]" if index else name: leaf
        for name, value in inputs.items()
        for index, leaf in enumerate(tensors_in(value))
        if leaf.requires_grad
    }
    results, seeds = zip(*used)
    return dict(
        zip(leaves, torch.autograd.grad(results, list(leaves.values()), seeds, materialize_grads=True))
    )


class Ops:
    """The public ops, bound to one back end: `ops.kda(...)` is `hybridattn.kda(..., backend=backend)`."""

    def __init__(self, backend):
        self.backend = backend
        self.device = device_of(backend)
        self.dtypes = dtypes_of(backend)
        self.interpreted = interpreted(backend)

    def __repr__(self):
        return f"Ops({self.backend!r})"

    def __getattr__(self, name):
        return partial(getattr(hybridattn, name), backend=self.backend)

    def size(self, compiled, slow):
        """Picks the second where tokens cost Python time: in the reference and Triton's interpreter."""
        return slow if self.interpreted or self.backend == "reference" else compiled

    def check(self, name, inputs, *, tolerance=None, floor=0.0):
        """Runs an op that changes no input, compares it with float64, and returns its result."""
        before = copy_of(inputs)
        result = getattr(self, name)(**inputs)
        assert_same_bits(inputs, before, name="input")
        tolerance = tolerance or TOLERANCE[tensors_in(inputs)[0].dtype]
        assert_close(result, exact(name, inputs), tolerance, floor=floor, name=name)
        return result

    def check_update(self, name, inputs, *, floor=0.0):
        """Runs an op on a pool of states, and compares its output and the pool with float64."""
        wide, before = widen(inputs), copy_of(without(inputs, POOLS[name]))
        expected = getattr(hybridattn, name)(**wide, backend="reference")
        out = getattr(self, name)(**inputs)
        assert_same_bits(without(inputs, POOLS[name]), before, name="input")
        assert_close(
            (out, inputs[POOLS[name]]), (expected, wide[POOLS[name]]), TOLERANCE[out.dtype], floor=floor
        )

    def check_gradients(self, name, inputs, *, through=None, floor=0.0):
        """Compares gradients with float64 autograd and returns them. `through` picks the results used."""
        seeds = [
            torch.randn_like(result) if through is None or index in through else None
            for index, result in enumerate(tensors_in(getattr(self, name)(**inputs)))
        ]
        before = copy_of((inputs, seeds))
        found = gradients(getattr(self, name), inputs, seeds)
        assert_same_bits((inputs, seeds), before, name="input")
        wanted = gradients(getattr(Ops("reference"), name), widen(inputs), seeds)
        main_tolerance = GRADIENT_TOLERANCE[tensors_in(inputs)[0].dtype]
        for argument, gradient in found.items():
            tolerance = max(main_tolerance, GRADIENT_TOLERANCE[gradient.dtype])
            assert_close(gradient, wanted[argument], tolerance, floor=floor, name=f"gradient of {argument}")
        return found


def ints(values, dtype=torch.int32):
    return torch.tensor(values, dtype=dtype)


def bounds(lengths, dtype=torch.int32):
    return ints([0, *accumulate(lengths)], dtype)


def poisoned(shape, dtype):
    """Memory that spoils any result that depends on it. 255 is NaN in every field of an FP8 row."""
    filler = torch.nan if dtype.is_floating_point else {torch.uint8: 255, torch.bool: True}.get(dtype, 2**30)
    return torch.full(shape, filler, dtype=dtype)


def view_of(tensor, style):
    """The same values as a view of a larger, poisoned buffer, in one of the `VIEWS`."""
    shape = tensor.shape
    if tensor.dtype is torch.uint8:  # FP8 rows must stay contiguous and aligned.
        view = poisoned((shape[0], shape[1] + 1, shape[2] + 8), tensor.dtype)[:, 1:, 4:-4]
    elif style == "padded":
        view = poisoned([size + 1 for size in shape], tensor.dtype)[(slice(1, None),) * len(shape)]
    elif style == "stepped":
        view = poisoned((*shape, 2), tensor.dtype)[..., 1]
    else:
        view = poisoned(shape[::-1], tensor.dtype).permute(*reversed(range(len(shape))))
    return view.copy_(tensor)


def as_views(nest, style):
    return map_tensors(partial(view_of, style=style), nest)


def token_axes(lengths):
    """The [B,T] axes and `cu_seqlens` for a tuple (B, T), or for a list of packed sequences' lengths."""
    return (lengths, None) if isinstance(lengths, tuple) else ((1, sum(lengths)), bounds(lengths))


def sequence_lengths(lengths):
    return [lengths[1]] * lengths[0] if isinstance(lengths, tuple) else lengths


def kda_inputs(
    lengths,
    *,
    heads=2,
    group=1,
    key_dim=32,
    value_dim=32,
    dtype=torch.float32,
    per_head=False,
    gate=0.1,
    state=False,
):
    """Legal inputs of `kda`. `gate` is the typical size of the log-decay."""
    axes, cu_seqlens = token_axes(lengths)
    value_axes = (*axes, heads * group)
    inputs = {
        "q": torch.randn(*axes, heads, key_dim).to(dtype),
        "k": (0.99 * normalize(torch.randn(*axes, heads, key_dim), dim=-1)).to(dtype),
        "v": torch.randn(*value_axes, value_dim).to(dtype),
        "g": -gate * softplus(torch.randn(value_axes if per_head else (*value_axes, key_dim))),
        "beta": torch.rand(value_axes),
        "cu_seqlens": cu_seqlens,
    }
    if state:
        inputs["initial_state"] = torch.randn(
            len(sequence_lengths(lengths)), heads * group, key_dim, value_dim
        )
    return inputs


def conv_inputs(lengths, *, channels=24, taps=4, dtype=torch.float32, bias=True, history=False):
    axes, cu_seqlens = token_axes(lengths)
    inputs = {
        "x": torch.randn(*axes, channels).to(dtype),
        "weight": torch.randn(channels, taps).to(dtype),
        "bias": torch.randn(channels).to(dtype) if bias else None,
        "cu_seqlens": cu_seqlens,
    }
    if history:
        inputs["history"] = torch.randn(len(sequence_lengths(lengths)), taps - 1, channels).to(dtype)
    return inputs


def pool_inputs(name, lengths, slots, *, pool_size=6, **options):
    """Inputs of `kda_update` or `causal_conv1d_update`."""
    if name == "kda_update":
        inputs = kda_inputs(lengths, **{"heads": 1, "group": 2, "value_dim": 24, **options})
        heads, value_dim = inputs["v"].shape[2:]
        pool = torch.randn(pool_size, heads, inputs["k"].shape[3], value_dim)
    else:
        inputs = conv_inputs(lengths, **options)
        channels, taps = inputs["weight"].shape
        pool = torch.randn(pool_size, taps - 1, channels).to(inputs["x"].dtype)
    return {**inputs, POOLS[name]: pool, "slots": ints(slots)}


def tokens_of(inputs, span):
    """The inputs of a delta rule or a convolution, cut to a range of tokens."""
    return {name: value[:, span] if name in TOKEN_INPUTS else value for name, value in inputs.items()}


def gate_inputs(shape, *, dtype=torch.float32):
    return {
        "raw": (3 * torch.randn(shape)).to(dtype),
        "a_log": torch.randn(shape[2]),
        "dt_bias": torch.randn(shape[2:]),
    }


def norm_inputs(shape, *, dtype=torch.float32):
    x, gate = torch.randn(2, *shape).to(dtype)
    return {"x": x, "gate": gate, "weight": torch.randn(shape[-1]).to(dtype)}


def merge_inputs(parts, shape, *, dtype=torch.float32):
    return {"outputs": torch.randn(parts, *shape).to(dtype), "lses": 3 * torch.randn(parts, *shape[:-1])}


def lay_out(sequences, page_size=None):
    """Puts each sequence's rows in a flat cache or in shuffled pages. Returns the cache and its keywords."""
    lengths = [len(rows) for rows in sequences]
    row_shape, dtype = sequences[0].shape[1:], sequences[0].dtype
    if page_size is None:
        cache = poisoned((len(sequences), max(lengths) + 2, *row_shape), dtype)
        for room, rows in zip(cache, sequences):
            room[: len(rows)] = rows
        return cache, {"seq_lens": ints(lengths)}
    counts = [-(-length // page_size) for length in lengths]
    # The first and the last page belong to nobody.
    cache = poisoned((sum(counts) + 2, page_size, *row_shape), dtype)
    table = torch.full((len(sequences), max(counts) + 2), -1, dtype=torch.int32)
    table[:, -1] = 2**30
    for entries, pages, rows in zip(table, (1 + torch.randperm(sum(counts))).split(counts), sequences):
        entries[: len(pages)] = pages
        row = torch.arange(len(rows))
        cache[pages[row // page_size], row % page_size] = rows
    return cache, {"seq_lens": ints(lengths), "page_table": table}


def mla_inputs(queries, keys, *, heads=4, latent=32, rope=16, dtype=torch.float32, page_size=None):
    """Inputs of `mla`: `queries` as in `token_axes`, and `keys` each sequence's length."""
    axes, cu_seqlens = token_axes(queries)
    kv, layout = lay_out([torch.randn(length, latent + rope).to(dtype) for length in keys], page_size)
    q = torch.randn(*axes, heads, latent + rope).to(dtype)
    options = {"scale": 1.5 * (latent + rope) ** -0.5, "value_dim": latent, "return_lse": True}
    return {"q": q, "kv": kv, "cu_seqlens": cu_seqlens, **layout, **options}


def sparse_inputs(queries, keys, topk, *, block_size=1, **options):
    """Inputs of `sparse_mla`, with unordered units: some repeated, negative, future or past the end."""
    inputs = mla_inputs(queries, keys, **options)
    units = [
        torch.randint(-1, -(-length // block_size) + 1, (count, topk), dtype=torch.int32)
        for count, length in zip(sequence_lengths(queries), keys)
    ]
    return {
        **inputs,
        "indices": torch.cat(units).view(*inputs["q"].shape[:2], topk),
        "block_size": block_size,
    }


def attention_inputs(
    queries,
    keys,
    *,
    heads=2,
    key_heads=None,
    key_dim=32,
    rope=0,
    value_dim=16,
    dtype=torch.float32,
    page_size=None,
):
    """Inputs of `attention`. Unpaged keys are packed where queries are. With a `rope`, keys are a pair."""
    (axes, cu_seqlens), key_heads = token_axes(queries), key_heads or heads
    packed = cu_seqlens is not None and page_size is None
    layout = {"cu_seqlens_k": bounds(keys)} if packed else {"seq_lens": ints(keys)}
    if cu_seqlens is not None:
        layout = {"cu_seqlens": cu_seqlens, **layout}
    if page_size is not None:
        # Every tensor takes the same pages. Place 0 is for the rows that no sequence uses.
        places, paging = lay_out((1 + torch.arange(sum(keys), dtype=torch.float64)).split(keys), page_size)
        places, layout = places.nan_to_num(0).long(), layout | paging

    def rows(*shape):
        sequences = [torch.randn(length, *shape).to(dtype) for length in keys]
        if page_size is not None:
            return torch.cat([poisoned((1, *shape), dtype), *sequences])[places]
        return torch.cat(sequences)[None] if packed else lay_out(sequences)[0]

    q = (1.5 * torch.randn(*axes, heads, key_dim + rope)).to(dtype)
    k = (rows(key_heads, key_dim), rows(rope)) if rope else rows(key_heads, key_dim)
    return {"q": q, "k": k, "v": rows(key_heads, value_dim), **layout, "return_lse": True}


def indexer_inputs(queries, keys, topk, *, heads=4, width=32, dtype=torch.float32, page_size=None):
    """Inputs of `index_topk`: small integers, so scores are exact in any order of sums, and often tie."""
    axes, cu_seqlens = token_axes(queries)
    k, layout = lay_out([torch.randint(-3, 4, (length, width)).to(dtype) for length in keys], page_size)
    q = torch.randint(-3, 4, (*axes, heads, width)).to(dtype)
    weights = torch.randint(-2, 4, (*axes, heads)).float()
    return {"q": q, "k": k, "weights": weights, "topk": topk, "cu_seqlens": cu_seqlens, **layout}


def fp8_rows(tokens, latent, rope):
    """FP8 rows with an arbitrary scale for each group, and the float32 numbers that they stand for."""
    values = (100 * torch.randn(tokens, latent)).clamp(-448, 448).to(torch.float8_e4m3fn)
    scales = (0.5 + torch.rand(tokens, -(-latent // 128))) / 100
    rotary = torch.randn(tokens, rope).bfloat16()
    fields = [_bytes(x).view(tokens, x.shape[1] * x.itemsize) for x in (values, scales, rotary)]
    numbers = values.float() * scales[:, torch.arange(latent) // 128]
    return torch.cat(fields, 1), torch.cat([numbers, rotary.float()], 1)


def without(inputs, *names):
    return {name: value for name, value in inputs.items() if name not in names}


def ops_called(run):
    """The names of the PyTorch and hybridattn ops that `run()` calls."""
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
        run()
    return {event.name for event in profile.events()}
