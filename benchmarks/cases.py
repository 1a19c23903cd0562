"""Benchmark problems on random data: how to run each, how to check it, and its useful work."""

from dataclasses import replace

import block_cases
import interface_cases
import torch
from problem import DTYPES, Problem, nbytes, randn

import hybridattn as ha
from hybridattn.testing import inputs as make
from hybridattn.testing.accuracy import relative_error

SCALE = 192**-0.5


def uneven(total, sequences):
    """Lengths of at least 1 whose logarithms are spread widely."""
    shares = torch.randn(sequences, generator=torch.Generator().manual_seed(1)).mul(1.5).softmax(0)
    lengths = (shares * (total - sequences)).long() + 1
    lengths[0] += total - lengths.sum()
    return lengths


def head_major(x):
    """The same numbers as a transposed view of [B,H,T,...]."""
    return x.transpose(1, 2).contiguous().transpose(1, 2)


def _given(inputs):
    return {name: x for name, x in inputs.items() if x is not None}


def _delta_inputs(batch, tokens, heads, width, dtype, gate, per_head=False):
    widths = {"heads": heads, "key_dim": width, "value_dim": width}
    inputs = make.kda_inputs((batch, tokens), **widths, dtype=DTYPES[dtype], gate=gate, per_head=per_head)
    return _given(inputs)


def kda(tokens=2048, heads=32, width=128, sequences=1, dtype="f32", gate=0.1, per_head=False, view=False):
    inputs = _delta_inputs(1, tokens, heads, width, dtype, gate, per_head)
    if view:
        inputs = {name: head_major(x) for name, x in inputs.items()}
    lengths = uneven(tokens, sequences)
    cu_seqlens, checked = make.bounds(lengths.tolist()), min(int(lengths[0]), 1024)

    def error(out):
        expected = ha.kda(*(x.detach()[:, :checked, -1:].double() for x in inputs.values()))[0]
        return relative_error(out[:, :checked, -1:], expected)

    traffic = nbytes(*inputs.values(), inputs["v"]) + 4 * sequences * heads * width**2
    flops = 6 * tokens * heads * width**2
    layout = {"cu_seqlens": cu_seqlens}
    return Problem(lambda: ha.kda(**inputs, **layout)[0], error, flops, traffic, inputs, layout=layout)


def kda_decode(batch=1, tokens=1, heads=32, width=128, dtype="f32"):
    inputs = _delta_inputs(batch, tokens, heads, width, dtype, 0.1)
    states, slots = randn(batch, heads, width, width, dtype="f32") / 10, torch.arange(batch)
    sample = [x[-1:].double() for x in inputs.values()]
    expected = ha.kda(*sample, initial_state=states[-1:].double())[0]
    q, k, v, g, beta = inputs.values()
    return Problem(
        lambda: ha.kda_update(q, k, v, g, beta, states, slots),
        lambda out: relative_error(out[-1:], expected),
        6 * batch * tokens * heads * width**2,
        2 * states.nbytes,
        inputs | {"states": states},
    )


def attention(tokens=4096, heads=16, width=192, value=128, sequences=1, cached=0, dtype="f32", view=False):
    lengths = uneven(tokens, sequences)
    keys = tokens + sequences * cached
    q, k = randn(1, tokens, heads, width, dtype=dtype), randn(1, keys, heads, width, dtype=dtype)
    inputs = {"q": q, "k": k, "v": randn(1, keys, heads, value, dtype=dtype)}
    if view:
        inputs = {name: head_major(x) for name, x in inputs.items()}
    layout = {
        "cu_seqlens": make.bounds(lengths.tolist()),
        "cu_seqlens_k": make.bounds((lengths + cached).tolist()),
    }
    end = int(lengths[0])
    checked = slice(max(end - 4, 0), end)

    def error(out):
        q, k, v = (x.detach()[:, :, -1:].double() for x in inputs.values())
        expected = ha.attention(q[:, checked], k[:, : end + cached], v[:, : end + cached])
        return relative_error(out[:, checked, -1:], expected)

    flops = 2 * heads * (width + value) * float((lengths * (cached + (lengths + 1) / 2)).sum())
    traffic = nbytes(*inputs.values()) + q.nbytes * value // width
    return Problem(
        lambda: ha.attention(**inputs, **layout),
        error,
        flops,
        traffic,
        inputs,
        dtype == "bf16",
        layout=layout,
    )


def grouped(tokens=1, keys=8192, batch=1, heads=32, key_heads=8, width=128, dtype="f32"):
    """Grouped-query attention. The queries are the last `tokens` of the `keys`."""
    q = randn(batch, tokens, heads, width, dtype=dtype)
    k, v = randn(2, batch, keys, key_heads, width, dtype=dtype)
    inputs = {"q": q, "k": k, "v": v}

    def error(out):
        query, key, value = (x.detach()[-1:, :, -1:].double() for x in inputs.values())
        return relative_error(out[-1:, -4:, -1:], ha.attention(query[:, -4:], key, value))

    flops = 4 * batch * heads * width * tokens * (keys - (tokens - 1) / 2)
    return Problem(lambda: ha.attention(q, k, v), error, flops, nbytes(q, q, k, v), inputs, dtype == "bf16")


def _random_units(visible, topk):
    """For each query, up to `topk` of its first `visible` units in ascending order, then -1."""
    units = [torch.randperm(int(count))[:topk].sort().values for count in visible]
    return torch.nn.utils.rnn.pad_sequence(units, batch_first=True, padding_value=-1).int()


def compressed(tokens=256, keys=8192, heads=64, every=4, topk=512, window=128, dtype="f32"):
    """DeepSeek-V4: the last `tokens` of `keys` attend to a window, and to `topk` or all pooled rows."""
    q, recent = randn(1, tokens, heads, 512, dtype=dtype), randn(1, keys, 512, dtype=dtype)
    entries, positions = randn(1, keys // every, 512, dtype=dtype), torch.arange(keys - tokens, keys)[None]
    visible = (positions[0] + 1) // every
    indices = [] if topk is None else [_random_units(visible, topk)[None]]
    options = {"scale": 512**-0.5, "every": every, "sinks": torch.randn(heads)}

    def run(last=slice(None), cast=lambda x: x):
        return (ha.sparse_mla if indices else ha.mla)(
            cast(q[:, last]),
            cast(entries),
            *(x[:, last] for x in indices),
            positions=positions[:, last],
            recent=ha.RecentRows(cast(recent), window),
            **options,
        )

    def error(out):
        return relative_error(out[:, -2:], run(slice(-2, None), lambda x: x.detach().double()))

    pairs = float(visible.clamp(max=topk or keys).sum() + (positions + 1).clamp(max=window).sum())
    traffic = 2 * q.nbytes + min(pairs, keys // every + tokens + window) * entries[0, 0].nbytes
    inputs = {"q": q, "kv": entries, "recent": recent}
    return Problem(run, error, 4 * heads * 512 * pairs, traffic, inputs, dtype == "bf16")


def sparse_grouped(
    tokens=256, keys=8192, heads=24, key_heads=2, width=256, unit=4, topk=512, shared=True, dtype="f32"
):
    """Grouped queries over `topk` whole units and the unfinished one. By default, Qwen4's sizes."""
    q = randn(1, tokens, heads, width, dtype=dtype)
    k, v = randn(2, 1, keys, key_heads, width, dtype=dtype)
    ends = torch.arange(keys - tokens, keys) + 1
    lists = [_random_units(ends // unit, topk)[None] for _ in range(1 if shared else key_heads)]
    indices, options = lists[0] if shared else torch.stack(lists, 2), {"block_size": unit, "unfinished": True}

    def error(out):
        wide = (x.detach().double() for x in (q[:, -2:], k, v))
        return relative_error(out[:, -2:], ha.attention(*wide, indices=indices[:, -2:], **options))

    pairs = float(((ends // unit).clamp(max=topk) * unit + ends % unit).sum())
    return Problem(
        lambda: ha.attention(q, k, v, indices=indices, **options),
        error,
        4 * heads * width * pairs,
        2 * q.nbytes + min(pairs, keys) * 2 * k[0, 0].nbytes,
        {"q": q, "k": k, "v": v},
        dtype == "bf16",
    )


def _cache(keys, sequences, width, page, dtype):
    """A cache of `keys` tokens in all, in shuffled pages if `page` is given, and its layout keywords."""
    if page is None:
        cache, lengths, layout = randn(1, keys, width, dtype=dtype), torch.tensor([keys]), {}
    else:
        lengths = uneven(keys, sequences)
        counts = -(-lengths // page)
        order = torch.randperm(int(counts.sum()), dtype=torch.int32).split(counts.tolist())
        table = torch.nn.utils.rnn.pad_sequence(order, batch_first=True)
        cache, layout = randn(int(counts.sum()), page, width, dtype=dtype), {"page_table": table}
    if dtype == "fp8":
        rows, cache = cache.flatten(0, 1), cache.new_empty(*cache.shape[:2], 656, dtype=torch.uint8)
        ha.write_cache(cache, rows, torch.arange(len(rows)))
    return cache, lengths, layout | {"seq_lens": lengths}


def _last_query(layout, *tensors):
    """The layout keywords and the float64 or integer inputs of the batch's very last query."""
    sample = [x.detach()[-1:, -1:] for x in tensors]
    return {name: x[-1:] for name, x in layout.items()}, [
        x.double() if x.is_floating_point() else x for x in sample
    ]


def _wide(cache):
    return cache if cache.dtype == torch.uint8 else cache.detach()


def mla(tokens=1, heads=16, keys=8192, sequences=1, latent=512, page=None, dtype="f32", topk=None, unit=1):
    """`tokens` queries for each sequence; sparse with `topk`."""
    cache, lengths, layout = _cache(keys, sequences, latent + 64, page, dtype)
    q = randn(sequences, tokens, heads, latent + 64, dtype=dtype)
    inputs = {"q": q, "kv": cache}
    visible = (lengths[:, None] - torch.arange(tokens - 1, -1, -1)).clamp(min=1)
    layout["positions"] = visible - 1
    options, op = {"scale": SCALE, "value_dim": latent}, ha.mla
    if topk is not None:
        units = [torch.randperm(-(-int(n) // unit))[: topk // unit].sort().values for n in visible.flatten()]
        indices = torch.nn.utils.rnn.pad_sequence(units, batch_first=True, padding_value=-1)
        inputs["indices"] = indices.view(sequences, tokens, -1).int()
        options["block_size"], op, visible = unit, ha.sparse_mla, visible.clamp(max=topk)

    def error(out):
        own, (query, *indices) = _last_query(layout, q, *list(inputs.values())[2:])
        own["positions"] = own["positions"][:, -1:]
        expected = op(query.to(q.dtype), _wide(cache), *indices, **options, **own, backend="reference")
        return relative_error(out[-1:, -1:], expected.double())

    pairs = float(visible.sum())
    traffic = min(pairs, keys) * cache[0, 0].nbytes + 2 * q.nbytes
    flops = 2 * heads * (2 * latent + 64) * pairs
    return Problem(
        lambda: op(**inputs, **options, **layout),
        error,
        flops,
        traffic,
        inputs,
        q.dtype == torch.bfloat16,
        layout=layout | options,
    )


def indexer(
    tokens=128, heads=64, width=128, keys=16384, sequences=1, topk=2048, unit=1, page=None, dtype="f32"
):
    k, lengths, layout = _cache(keys, sequences, width, page, dtype)
    q, weights = randn(sequences, tokens, heads, width, dtype=dtype), torch.randn(sequences, tokens, heads)
    visible = (lengths[:, None] - torch.arange(tokens - 1, -1, -1)).clamp(min=1)
    options = {"topk": topk // unit, "block_size": unit}

    def error(out):
        """The share of the selection that differs."""
        own, (query, weight) = _last_query(layout, q, weights)
        expected = ha.index_topk(query, k.double(), weight, **options, **own)
        return 1 - float(torch.isin(expected, out[-1, -1]).double().mean())

    scored = float(visible[visible > topk].sum())
    traffic = (
        float(lengths[lengths > topk].sum()) * k[0, 0].nbytes + q.nbytes + 4 * visible.numel() * topk // unit
    )
    inputs = {"q": q, "k": k, "weights": weights}
    placed = layout | {"positions": visible - 1}
    flops = 2 * heads * width * scored
    return Problem(
        lambda: ha.index_topk(**inputs, **options, **placed), error, flops, traffic, inputs, dtype == "bf16"
    )


def _streaming(op, inputs, per_token, written):
    """An op that only moves memory. `per_token` names the inputs with a token axis."""

    def error(out):
        sample = {
            name: (x[:, :64] if name in per_token else x).detach().double() for name, x in inputs.items()
        }
        return relative_error(out[:, :64], op(**sample))

    return Problem(lambda: op(**inputs), error, 0, nbytes(*inputs.values()) + written, inputs)


def conv(tokens=2048, channels=4096, dtype="f32"):
    inputs = _given(make.conv_inputs((1, tokens), channels=channels, dtype=DTYPES[dtype], bias=False))
    return _streaming(lambda **x: ha.causal_conv1d(**x)[0], inputs, ["x"], inputs["x"].nbytes)


def gate(tokens=2048, heads=32, width=128, dtype="f32"):
    inputs = make.gate_inputs((1, tokens, heads, width), dtype=DTYPES[dtype])
    return _streaming(ha.kda_gate, inputs, ["raw"], 4 * inputs["raw"].numel())


def norm(tokens=2048, heads=32, width=128, dtype="f32"):
    inputs = make.norm_inputs((1, tokens, heads, width), dtype=DTYPES[dtype])
    return _streaming(ha.gated_rms_norm, inputs, ["x", "gate"], inputs["x"].nbytes)


def pool(tokens=20_000, width=512, every=4, weighted=True, overlap=False, dtype="f32"):
    """By each channel's softmax over a group if `weighted`, and otherwise by the group's mean."""
    names = ["x", "logits"][: 1 + weighted]
    inputs = {name: randn(1, tokens, width * (1 + overlap), dtype=dtype) for name in names}

    def error(out):
        sample = {name: x.detach()[:, : 4 * every].double() for name, x in inputs.items()}
        return relative_error(out[:, :4], ha.pool_tokens(**sample, every=every, overlap=overlap))

    traffic = nbytes(*inputs.values()) + tokens // every * width * inputs["x"].itemsize
    return Problem(lambda: ha.pool_tokens(**inputs, every=every, overlap=overlap), error, 0, traffic, inputs)


def write(tokens=8192, page=64, dtype="f32"):
    cache, _, _ = _cache(4 * tokens, 1, 576, page, dtype)
    rows, slots = randn(tokens, 576, dtype=dtype), torch.randperm(4 * tokens)[:tokens]

    def error(_):
        expected = cache.clone()
        ha.write_cache(expected, rows, slots, backend="reference")
        return float((cache != expected).double().mean())

    return Problem(
        lambda: ha.write_cache(cache, rows, slots), error, 0, rows.nbytes + tokens * cache[0, 0].nbytes
    )


def merge(tokens=512, heads=32, width=512, parts=4, dtype="f32"):
    outputs, lses = make.merge_inputs(parts, (tokens, heads, width), dtype=DTYPES[dtype]).values()
    expected = ha.merge_attention(outputs[:, :8].double(), lses[:, :8])[0]
    return Problem(
        lambda: ha.merge_attention(outputs, lses)[0],
        lambda out: relative_error(out[:8], expected),
        0,
        outputs.nbytes + outputs[0].nbytes,
    )


def with_backward(problem):
    """Forward and backward together. The arithmetic counts as three forwards."""
    leaves = [x.requires_grad_() for x in problem.inputs.values() if x.is_floating_point()]
    grad = torch.randn_like(problem.run())

    def run():
        with torch.enable_grad():
            out = problem.run()
            torch.autograd.grad(out, leaves, grad)
        return out

    traffic = problem.traffic + (problem.backward_traffic or problem.traffic + nbytes(*leaves))
    return replace(problem, run=run, forward=problem.run, flops=3 * problem.flops, traffic=traffic)


def through_drop_in(problem, call):
    return replace(problem, run=lambda: call(**problem.inputs, **problem.layout))


_OPS = [kda, kda_decode, attention, grouped, compressed, sparse_grouped, mla, indexer]
_OPS += [conv, gate, norm, pool, write, merge]
FAMILIES = {family.__name__: family for family in (*_OPS, *block_cases.FAMILIES, *interface_cases.FAMILIES)}


def build(family, backward=False, drop_in=False, **shape):
    torch.manual_seed(0)
    problem = FAMILIES[family](**shape)
    if drop_in:
        problem = through_drop_in(problem, interface_cases.DROP_INS[family])
    return with_backward(problem) if backward else problem
