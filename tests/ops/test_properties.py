"""Seeded random shapes, strides, dtypes, options and cuts, against float64."""

import torch
from hypothesis import Phase, given, settings
from hypothesis import strategies as st
from op_cases import outcome
from support import (
    POOLS,
    TOLERANCE,
    VIEWS,
    Ops,
    assert_close,
    assert_same_bits,
    attention_inputs,
    conv_inputs,
    exact,
    gate_inputs,
    indexer_inputs,
    ints,
    kda_inputs,
    map_tensors,
    merge_inputs,
    mla_inputs,
    norm_inputs,
    pool_inputs,
    sequence_lengths,
    sparse_inputs,
    tokens_of,
    view_of,
    without,
)

from hybridattn import fp8_row_bytes

# A tiny result can cancel to almost nothing. Its error is then taken against the size of its terms.
FLOOR = 0.1
GRADIENT_FLOOR = 0.5


def for_random_cases(ops, check, *, examples=60):
    """Calls `check(Draws)` on the same sequence of cases in every run."""

    # Cases are small already, and shrinking one takes minutes.
    @settings(phases=[Phase.generate], max_examples=examples // ops.size(1, 6 if ops.interpreted else 3))
    @given(st.data(), st.integers(0, 2**31))
    def run(data, seed):
        torch.manual_seed(seed)
        check(Draws(ops, data))

    run()


class Draws:
    def __init__(self, ops, data):
        self.ops, self.draw = ops, data.draw
        self.dtype = self.choose(*ops.dtypes)

    def choose(self, *options):
        return self.draw(st.sampled_from(options))

    def flag(self):
        return self.draw(st.booleans())

    def integer(self, low, high):
        return self.draw(st.integers(low, high))

    def width(self):
        return self.choose(16, 1, 2, 7, 15, 17, 33, *self.ops.size((64, 100, 128, 129, 200, 260), ()))

    def lengths(self):
        """A (B, T) tuple or a list of packed lengths, as `token_axes` takes them."""
        length = st.sampled_from([3, 0, 1, 2, 17, *self.ops.size((15, 16, 31, 48, 63, 64, 65, 129), ())])
        most = self.ops.size(4, 2)
        return self.draw(
            st.tuples(st.integers(1, most), length) | st.lists(length, min_size=1, max_size=most)
        )

    def keys(self, queries):
        cached = (7, 0, 1, 63, 64, *self.ops.size((255, 513, 2049), ()))
        return [count + self.choose(*cached) for count in sequence_lengths(queries)]

    def delta_rule_options(self):
        return {
            "heads": self.choose(1, *self.ops.size((2, 5), ())),
            "group": self.choose(1, 2, *self.ops.size((3,), ())),
            "key_dim": self.width(),
            "value_dim": self.width(),
            "per_head": self.flag(),
            "gate": self.choose(0.1, 0, 1e-3, 2, 50, 3000),
            "dtype": self.dtype,
        }

    def visibility(self, queries, keys):
        options = {"causal": not self.flag()}
        if self.flag():
            options["seq_starts"] = ints([self.integer(0, length) for length in keys])
        if self.flag():
            rows = [
                torch.randint(max(length, 1), (count,))
                for count, length in zip(sequence_lengths(queries), keys)
            ]
            options["positions"] = torch.cat(rows).view(
                queries if isinstance(queries, tuple) else (1, sum(queries))
            )
        return options

    def disguise(self, inputs, *side_inputs):
        """Gives each tensor its own strides, each index tensor its own dtype, and each side input too."""

        def restride(tensor):
            if tensor.dtype in (torch.int32, torch.int64):
                tensor = tensor.to(self.choose(torch.int32, torch.int64))
            style = self.choose(None, *VIEWS)
            return tensor if style is None else view_of(tensor, style)

        sides = {name: inputs[name].to(self.choose(*self.ops.dtypes)) for name in side_inputs}
        return map_tensors(restride, {**inputs, **sides})

    def check(self, name, inputs):
        self.ops.check(name, inputs, floor=FLOOR)
        if self.ops.backend != "reference":
            self.ops.check_gradients(name, inputs, floor=GRADIENT_FLOOR)


def test_kda(ops):
    def check(draws):
        inputs = kda_inputs(draws.lengths(), state=draws.flag(), **draws.delta_rule_options())
        inputs["beta"] *= draws.choose(1, 2)
        inputs["qk_l2norm"] = inputs["k"].shape[3] > 1 and draws.flag()
        draws.check("kda", draws.disguise(inputs, "g", "beta"))

    for_random_cases(ops, check, examples=36)


def test_kda_cut_into_calls_and_summaries(ops):
    def check(draws):
        tokens = draws.integer(1, ops.size(200, 40))
        inputs = kda_inputs((1, tokens), state=True, **draws.delta_rule_options())
        cuts = [0, *sorted(draws.draw(st.lists(st.integers(0, tokens), max_size=2))), tokens]
        expected, state = exact("kda", inputs), inputs.pop("initial_state")
        pool, outputs = state.clone(), []
        for span in map(slice, cuts, cuts[1:]):
            outputs.append(ops.kda_update(**tokens_of(inputs, span), states=pool, slots=ints([0])))
            state = ops.kda_summary(**without(tokens_of(inputs, span), "q")).apply(state)
        assert_close(
            (torch.cat(outputs, 1), pool, state),
            (*expected, expected[1]),
            TOLERANCE[draws.dtype],
            floor=FLOOR,
        )

    for_random_cases(ops, check, examples=30)


def test_pools(ops):
    def check(draws):
        name, lengths = draws.choose(*POOLS), draws.lengths()
        count, free = len(sequence_lengths(lengths)), torch.randperm(8).tolist()
        slots = [-1 if draws.integer(0, 3) == 3 else free.pop() for _ in range(count)]
        sizes = {"channels": draws.width(), "taps": draws.integer(1, 6), "dtype": draws.dtype}
        options = draws.delta_rule_options() if name == "kda_update" else sizes
        inputs = pool_inputs(name, lengths, slots, pool_size=8, **options)
        if draws.flag():
            inputs["fresh"] = torch.rand(count) < 0.5
        if draws.flag():
            inputs["save_slots"] = torch.full(next(iter(inputs.values())).shape[:2], -1)
            saved = torch.randperm(inputs["save_slots"].numel())[: len(free)]
            inputs["save_slots"].view(-1)[saved] = torch.tensor(free)[: len(saved)]
        ops.check_update(name, draws.disguise(inputs), floor=FLOOR)

    for_random_cases(ops, check)


def test_attention_ops(ops):
    def check(draws):
        name, queries = draws.choose("mla", "sparse_mla", "attention"), draws.lengths()
        keys, few_queries = draws.keys(queries), sum(sequence_lengths(queries)) < 20
        heads = draws.choose(
            2, 1, 3, *((17, *ops.size((16, 130), ())) if few_queries and name != "attention" else ())
        )
        shape = {"heads": heads, "rope": draws.choose(0, 1, 6, 64), "dtype": draws.dtype}
        if name == "attention":
            shape.update(key_heads=heads, page_size=draws.choose(None, None, 1, 16))
            shape["heads"] = heads = heads * draws.choose(1, 1, 2, 5)
            inputs = attention_inputs(queries, keys, key_dim=draws.width(), value_dim=draws.width(), **shape)
        else:
            shape.update(latent=draws.width(), page_size=draws.choose(None, 1, 7, 16, 64))
            if name == "mla":
                inputs = mla_inputs(queries, keys, **shape)
            else:
                topk, block_size = draws.choose(
                    (5, 1), (1, 1), (65, 1), (ops.size(300, 17), 1), (9, 3), (3, 16), (2, ops.size(64, 20))
                )
                inputs = sparse_inputs(queries, keys, topk, block_size=block_size, **shape)
        inputs.update(draws.visibility(queries, keys), window=draws.choose(None, None, 1, 16, 100))
        sinks = {"sinks": torch.randn(heads)} if draws.flag() else {}
        draws.check(name, draws.disguise({**inputs, **sinks}, *sinks))

    for_random_cases(ops, check, examples=72)


def test_index_topk(kernels):
    def check(draws):
        queries = draws.lengths()
        keys, topk = draws.keys(queries), draws.choose(3, 1, 16, 65, 300)
        shape = {"heads": draws.choose(2, 1, 17, 64), "width": draws.width(), "dtype": draws.dtype}
        inputs = indexer_inputs(queries, keys, topk, page_size=draws.choose(None, 1, 7, 64), **shape)
        inputs.update(draws.visibility(queries, keys), block_size=draws.choose(1, 1, 3, 16, 64))
        assert_same_bits(kernels.index_topk(**draws.disguise(inputs, "weights")), exact("index_topk", inputs))

    for_random_cases(kernels, check)


def test_convolution(ops):
    def check(draws):
        sizes = {"channels": draws.width(), "taps": draws.integer(1, 6), "dtype": draws.dtype}
        inputs = conv_inputs(draws.lengths(), bias=draws.flag(), history=draws.flag(), **sizes)
        draws.check(
            "causal_conv1d", draws.disguise({**inputs, "activation": draws.choose("silu", None)}, "weight")
        )

    for_random_cases(ops, check)


def test_gate_norm_and_merge(ops):
    def check(draws):
        shape = (draws.integer(0, 2), draws.choose(3, 0, 1, 17), draws.choose(2, 1, 33), draws.width())
        gate = {
            **gate_inputs(shape[: draws.choose(4, 3)], dtype=draws.dtype),
            "lower_bound": draws.choose(None, -5),
        }
        draws.check("kda_gate", draws.disguise(gate, "a_log", "dt_bias"))
        norm = {**norm_inputs(shape[draws.integer(0, 3) :], dtype=draws.dtype), "eps": 0.1}
        draws.check(
            "gated_rms_norm",
            draws.disguise({**norm, "activation": draws.choose("sigmoid", "silu")}, "gate", "weight"),
        )
        merge = merge_inputs(draws.integer(1, 5), shape[draws.integer(0, 2) :], dtype=draws.dtype)
        merge["lses"][torch.rand_like(merge["lses"]) < 0.3] = -torch.inf
        draws.check("merge_attention", draws.disguise(merge))

    for_random_cases(ops, check, examples=36)


def test_write_cache(kernels):
    def check(draws):
        pages, page_size, tokens = draws.integer(1, 5), draws.choose(4, 1, 7, 64), draws.integer(0, 40)
        latent, rope = draws.choose(16, 48, 128, 144, 400), draws.choose(0, 2, 64)
        if draws.flag():
            cache = torch.zeros(pages, page_size, fp8_row_bytes(latent, rope), dtype=torch.uint8)
        else:
            cache = torch.randn(pages, page_size, latent + rope).to(draws.choose(*kernels.dtypes))
        rows = (torch.randn(tokens, latent + rope) * 10.0 ** draws.integer(-6, 3)).to(draws.dtype)
        slots = (torch.randperm(pages * page_size + tokens)[:tokens] - tokens).clamp(min=-1)
        inputs = {
            "cache": cache,
            "rows": rows.split([latent, rope], 1) if draws.flag() else rows,
            "slots": slots,
        }
        views = draws.disguise(inputs)
        kernels.write_cache(**views)
        assert_same_bits(views["cache"], outcome(Ops("reference"), "write_cache", inputs))

    for_random_cases(kernels, check)
