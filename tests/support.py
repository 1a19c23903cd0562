"""What the test files share: back ends, comparisons against float64, views and input makers."""

import os
from functools import partial

import torch
from torch.utils._pytree import tree_leaves, tree_map_only

import hybridattn
from hybridattn.testing.accuracy import relative_error, worst_error
from hybridattn.testing.inputs import (  # noqa: F401
    POOLS,
    attention_inputs,
    bounds,
    conv_inputs,
    gate_inputs,
    indexer_inputs,
    ints,
    kda_inputs,
    lay_out,
    merge_inputs,
    mla_inputs,
    norm_inputs,
    poisoned,
    pool_inputs,
    sequence_lengths,
    sparse_inputs,
    token_axes,
)

IN_INTERPRETER = os.environ.get("TRITON_INTERPRET") == "1"
DTYPES = (torch.float32, torch.bfloat16, torch.float16)
TOLERANCE = {torch.float64: 1e-12, torch.float32: 1e-5, torch.bfloat16: 6e-3, torch.float16: 6e-3}
GRADIENT_TOLERANCE = {torch.float32: 1e-4, torch.bfloat16: 1.2e-2, torch.float16: 6e-3}
WORST_FACTOR = 6
VIEWS = ("padded", "stepped", "reversed axes")
TOKEN_INPUTS = {"q", "k", "v", "g", "beta", "x"}
# The argument that each in-place op writes.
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


def tokens_of(inputs, span):
    """The inputs of a delta rule or a convolution, cut to a range of tokens."""
    return {name: value[:, span] if name in TOKEN_INPUTS else value for name, value in inputs.items()}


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
