"""`compat.fla` against the installed fla's signatures and reference functions."""

import inspect
from importlib import import_module
from itertools import pairwise

import pytest
import torch
from support import assert_close, bounds
from torch.nn.functional import conv1d, silu

from hybridattn.compat import fla as ours

pytestmark = pytest.mark.filterwarnings("ignore:Triton is not supported")
HOMES = (
    "ops.kda",
    "ops.gated_delta_rule",
    "modules",
    "modules.causal_conv1d",
    "modules.norm.fused_norm_gate",
)
RULES = ["chunk_kda", "fused_recurrent_kda", "chunk_gated_delta_rule", "fused_recurrent_gated_delta_rule"]


def theirs(name):
    modules = (import_module(f"fla.{home}") for home in HOMES)
    return next(getattr(module, name) for module in modules if callable(getattr(module, name, None)))


def parameters(function):
    return [(p.name, p.kind, p.default) for p in inspect.signature(function).parameters.values()]


def leaves(*shapes):
    return [torch.randn(shape, requires_grad=True) for shape in shapes]


def assert_same_function(found, expected, inputs):
    """Compares results, and the gradients of a random mix of them."""
    assert_close(found, expected)
    weights = [torch.randn_like(x) for x in found]
    losses = (sum((x * w).sum() for x, w in zip(results, weights)) for results in (found, expected))
    assert_close(*(torch.autograd.grad(loss, inputs, retain_graph=True) for loss in losses))


@pytest.mark.parametrize("name", ours.__all__)
def test_signatures_and_defaults(name):
    own, original = getattr(ours, name), theirs(name)
    assert parameters(own) == parameters(original)
    for method in ("forward", "step"):
        if hasattr(original, method):
            assert parameters(getattr(own, method)) == parameters(getattr(original, method))


@pytest.mark.parametrize(
    ("name", "arguments"),
    [("ShortConvolution", (8, 4)), ("ShortConvolution", (8, 3, True, None)), ("FusedRMSNormGated", (8,)),
     ("FusedRMSNormGated", (8, False)), ("FusedRMSNormSwishGate", (8,))],
)  # fmt: skip
def test_modules_start_with_the_same_weights_and_attributes(name, arguments):
    modules = []
    for kind in (getattr(ours, name), theirs(name)):
        torch.manual_seed(0)
        modules.append(kind(*arguments))
    torch.testing.assert_close(*(module.state_dict() for module in modules), rtol=0, atol=0)
    own, original = ({k: v for k, v in vars(module).items() if k[0] != "_"} for module in modules)
    assert own == original


def naive_rule(q, k, v, g, beta, **options):
    if g.ndim == 4:
        return theirs("naive_recurrent_kda")(q, k, v, g, beta, **options)
    q, k = (x.repeat_interleave(v.shape[2] // x.shape[2], 2) for x in (q, k))
    return theirs("naive_recurrent_gated_delta_rule")(q, k, v, beta, g, **options)


def unit(x):
    return x * (x.square().sum(-1, keepdim=True) + 1e-6).rsqrt()


def tokens_for(name, batch=1):
    gate = (batch, 9, 4, 16) if "kda" in name else (batch, 9, 4)
    return leaves((batch, 9, 2, 16), (batch, 9, 2, 16), (batch, 9, 4, 24), gate, (batch, 9, 4))


@pytest.mark.parametrize("name", RULES)
def test_delta_rules_with_their_defaults(name):
    q, k, v, g, beta = inputs = tokens_for(name, batch=2)
    tokens = {"q": q, "k": unit(k), "v": v, "g": -g.exp(), "beta": beta.sigmoid()}
    out, state = getattr(ours, name)(**tokens)
    assert state is None
    assert_same_function([out], naive_rule(**tokens)[:1], inputs)


@pytest.mark.parametrize("layout", ["state_v_first", "transpose_state_layout"])
@pytest.mark.parametrize("name", RULES)
def test_delta_rules_with_everything_in_the_kernel(name, layout):
    q, k, v, raw, logits = inputs = tokens_for(name)
    a_log, dt_bias, start = others = leaves(4, raw[0, 0].numel(), (2, 4, 24, 16))
    options = {"A_log": a_log, "dt_bias": dt_bias, "allow_neg_eigval": True, "scale": 0.3, layout: True}
    options |= {f"use_{part}_in_kernel": True for part in ("qk_l2norm", "gate", "beta_sigmoid")}
    gate = theirs("naive_kda_gate" if "kda" in name else "naive_gdn_gate")
    if name == "chunk_kda":
        gate = theirs("naive_kda_lowerbound_gate")
        options |= {"lower_bound": -5.0, "safe_gate": True, "chunk_size": 32, "disable_recompute": True}
    before = start.detach().clone()
    found = getattr(ours, name)(
        q,
        k,
        v,
        raw,
        beta=logits,
        initial_state=start,
        output_final_state=True,
        cu_seqlens=bounds([2, 7]),
        **options,
    )
    tokens = unit(q), unit(k), v, gate(raw, a_log, dt_bias), 2 * logits.sigmoid()
    outs, states = zip(
        *(
            naive_rule(
                *(x[:, span] for x in tokens), scale=0.3, initial_state=state.mT, output_final_state=True
            )
            for span, state in zip((slice(2), slice(2, 9)), start[:, None])
        )
    )
    assert_same_function(found, (torch.cat(outs, 1), torch.cat(states).mT), inputs + others)
    assert torch.equal(start, before)


def test_recurrent_gated_delta_rule_adds_its_gates_and_needs_none():
    q, k, v, gk, g = tokens_for("kda")
    k, gk, ones, a_log = unit(k), -gk.exp(), torch.ones_like(g), torch.randn(4)
    raw = {"g": g, "use_gate_in_kernel": True, "A_log": a_log}
    start = torch.randn(1, 4, 16, 24).bfloat16()
    for gates, total in [
        ({}, 0 * gk),
        ({"gk": gk}, gk),
        ({"gk": gk, **raw}, gk + theirs("naive_gdn_gate")(g, a_log)[..., None]),
    ]:
        out, _ = ours.fused_recurrent_gdn(q, k, v, initial_state=start, **gates)
        assert_close(out, naive_rule(q, k, v, total, ones, initial_state=start)[0])


@pytest.mark.parametrize("tokens", [(), (5,), (2, 5), (2, 1, 5)])
def test_gates(tokens):
    g, a_log, dt_bias = inputs = leaves((*tokens, 3, 8), (1, 1, 3, 1), 24)
    expected = theirs("naive_kda_gate")(*inputs), theirs("naive_kda_lowerbound_gate")(g, None, dt_bias, -3.0)
    found = ours.fused_kda_gate(*inputs), ours.fused_kda_gate(g, None, dt_bias, -3.0)
    assert_same_function(found, expected, inputs)
    per_head = g[..., 0], a_log.flatten(), dt_bias[:3], torch.bfloat16
    torch.testing.assert_close(ours.fused_gdn_gate(*per_head), theirs("naive_gdn_gate")(*per_head))


def convolved(x, cache, conv):
    """The output and the next cache, for x [B,T,C]."""
    seen, taps = torch.cat([cache, x.mT], 2).double(), cache.shape[2]
    out = silu(conv1d(seen, conv.weight.double(), conv.bias.double(), groups=x.shape[2]))
    return out[..., 1:].mT, seen[..., -taps:]


@pytest.mark.parametrize("cached", [False, True])
@pytest.mark.parametrize("lengths", [[1], [3], [4], [9], [1, 2], [0, 3, 4, 1, 6]])
def test_convolution_and_its_next_cache(lengths, cached):
    conv, packing = ours.ShortConvolution(8, 4, bias=True), bounds(lengths)
    x, residual, cache = leaves((1, sum(lengths), 8), (1, sum(lengths), 8), (len(lengths), 8, 4))
    start = cache if cached else torch.zeros_like(cache)
    found = conv(x, residual, None, cache if cached else None, True, packing if len(lengths) > 1 else None)
    outs, caches = zip(*(convolved(x[:, a:b], s[None], conv) for (a, b), s in zip(pairwise(packing), start)))
    expected = torch.cat(outs, 1) + residual, torch.cat(caches)
    assert_same_function(found, expected, [x, residual, *conv.parameters(), *[cache] * cached])


@pytest.mark.parametrize("taps", [1, 2, 4])
@pytest.mark.parametrize("packed", [False, True])
@torch.no_grad()
def test_decoding_advances_the_cache_in_place(packed, taps):
    conv, cache = ours.ShortConvolution(8, taps, bias=True), torch.randn(3, 8, taps)
    for x, residual in torch.randn(3, 2, 3, 1, 8):
        expected, next_cache = convolved(x, cache, conv)
        if packed:
            out, returned = conv(
                x.view(1, 3, 8), residual.view(1, 3, 8), cache=cache, cu_seqlens=bounds([1] * 3)
            )
            assert returned is None
        else:
            out, returned = conv(x, residual, cache=cache, output_final_state=True)
            assert returned is cache
        assert_close(out.view(3, 1, 8), expected + residual)
        assert torch.equal(cache.double(), next_cache)


def test_convolution_masks_its_input_and_steps_from_nothing():
    conv, x, mask = (
        ours.ShortConvolution(8, 4, bias=True),
        torch.randn(2, 3, 8),
        torch.tensor([[0, 1, 1]] * 2),
    )
    empty, masked = torch.zeros(2, 8, 4), x * mask[..., None]
    assert_close(conv(x, mask=mask)[0], convolved(masked, empty, conv)[0])
    assert torch.equal(x, masked)
    assert_close(conv.step(x[:, 2:], None, None, True), convolved(x[:, 2:], empty, conv))


def test_the_convolution_function_has_no_activation_by_default():
    x, weight = torch.randn(2, 5, 8), torch.randn(8, 4)
    out, cache = ours.causal_conv1d(x, weight)
    assert cache is None
    assert_close(out, conv1d(x.mT.double(), weight[:, None].double(), padding=3, groups=8)[..., :5].mT)


@pytest.mark.parametrize(("options", "gate"), [({}, silu), ({"activation": "sigmoid"}, torch.sigmoid)])
def test_gated_norm(options, gate):
    norm, (x, g, residual) = ours.FusedRMSNormGated(32, **options), leaves((2, 3, 32), (6, 32), (2, 3, 32))
    torch.nn.init.normal_(norm.weight)
    reference = import_module("fla.modules.norm.layernorm").rms_norm_ref
    small, gated = x / 300, gate(g).view_as(x)  # Small enough for the default epsilon to show.
    assert_same_function([norm(small, g)], [reference(small, norm.weight, None) * gated], [x, g, norm.weight])
    out, total = reference(x, norm.weight, None, residual, prenorm=True)
    assert_same_function(norm(x, g, residual, prenorm=True), (out * gated, total), [x, g, residual])
    results = norm(x.bfloat16(), g, prenorm=True, residual_in_fp32=True)
    assert [result.dtype for result in results] == [torch.bfloat16, torch.float32]


@pytest.mark.parametrize(
    ("name", "option", "value"),
    [
        *((name, "ssm_state_indices", 0) for name in RULES),
        *((name, "A_log", torch.zeros(4)) for name in RULES),
        *((name, "allow_neg_eigval", True) for name in RULES),
        *(
            (name, option, 1)
            for name in RULES[::2]
            for option in (
                "cp_context",
                "return_intermediate_states",
                "use_graph",
                "max_num_seqs",
                "chunk_size",
            )
        ),
        ("fused_recurrent_gdn", "gv", torch.zeros(1)),
        ("chunk_gdn", "use_gate_in_kernel", True),
    ],
)
def test_the_delta_rules_ignore_no_option(name, option, value):
    q, k, v, g, beta = tokens_for(name)
    with pytest.raises((NotImplementedError, TypeError, ValueError), match=option):
        getattr(ours, name)(q, k, v, g, beta=beta, **{option: value})


@torch.no_grad()
def test_the_convolution_and_the_norm_ignore_no_option():
    x, cache, conv = torch.randn(1, 1, 8), torch.randn(1, 8, 4), ours.ShortConvolution(8, 4)
    before = cache.clone()
    for named, call in {
        "seq_idx": lambda: conv(x, cache=cache, seq_idx=x),
        "cp_context": lambda: conv(x, cache=cache, cp_context=1),
        "residual": lambda: conv(x, x[..., :4], cache=cache),
        "bias must": lambda: ours.causal_conv1d_update(x, cache, None, conv.weight[:, 0], x),
        "activation": lambda: ours.ShortConvolution(8, 4, activation="gelu"),
        "backend": lambda: ours.causal_conv1d(x, conv.weight[:, 0], backend="other"),
        "initial_state": lambda: ours.causal_conv1d(x, conv.weight[:, 0], initial_state=cache[..., 1:]),
        "a bias": lambda: ours.rms_norm_gated(x, x, None, x[0, 0]),
    }.items():
        with pytest.raises((NotImplementedError, TypeError, ValueError), match=named):
            call()
    assert torch.equal(cache, before)
