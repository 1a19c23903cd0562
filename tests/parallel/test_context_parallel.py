"""Real processes against one process in float64, gradients included."""

import random
from functools import partial
from itertools import accumulate, pairwise

import pytest
import rank_jobs
import torch
from rank_pool import RankPool
from support import (
    GRADIENT_TOLERANCE,
    TOLERANCE,
    as_views,
    assert_close,
    assert_same_bits,
    bounds,
    conv_inputs,
    exact,
    gradients,
    indexer_inputs,
    ints,
    kda_inputs,
    lay_out,
    map_tensors,
    tensors_in,
    token_axes,
    widen,
    without,
)

import hybridattn
from hybridattn.ops.latent_attention.api import latent_attention

PER_TOKEN = {"q", "k", "v", "g", "beta", "x", "kv", "indices", "weights", "q_nope", "q_rope"}
# Each cuts 40 tokens.
CUTS = {
    2: [[20, 20], [39, 1], [0, 40], [40, 0]],
    3: [[13, 14, 13], [17, 0, 23], [2, 1, 37]],
    4: [[10, 10, 10, 10], [0, 19, 1, 20], [21, 2, 17, 0], [0, 0, 40, 0]],
}
# Sequences that span ranks, end on their edges, lie inside one, and are empty.
BATCHES = {"two rows": (2, 40), "packed": [0, 3, 17, 0, 1, 19, 0], "packed, one long": [1, 37, 2]}
every_batch = pytest.mark.parametrize("lengths", BATCHES.values(), ids=BATCHES)


def split(inputs, cut):
    """Each rank's keywords."""
    return [
        {
            name: map_tensors(lambda x, span=span: x[:, slice(*span)].clone(), value)
            if name in PER_TOKEN
            else value
            for name, value in inputs.items()
        }
        for span in pairwise([0, *accumulate(cut)])
    ]


def join(found):
    """Ranks' gradients as one process would have them: tokens in a row, and the rest summed."""
    return {
        name: torch.cat(parts, 1) if name.split("[")[0] in PER_TOKEN else sum(x.double() for x in parts)
        for name in found[0]
        for parts in [[own[name] for own in found]]
    }


def check(pool, name, inputs, cuts=None, *, one_process=None, stateful=False):
    """If `stateful`, the second result is a state that every rank gets, and uses in its own way."""
    one_process = one_process or getattr(hybridattn, name)
    wanted = tensors_in(one_process(**widen(inputs)))
    dtype = tensors_in(inputs)[0].dtype
    seeds = [torch.randn(x.shape).to(dtype) for x in wanted]
    state_seeds = [torch.randn(wanted[-1].shape).to(dtype) for _ in range(pool.size)]
    total_seeds = [seeds[0], sum(widen(state_seeds))] if stateful else seeds
    wanted_gradients = gradients(one_process, widen(inputs), total_seeds)
    for cut in cuts or CUTS[pool.size]:
        own_seeds = (
            zip(seeds[0].split(cut, 1), state_seeds) if stateful else zip(*(x.split(cut, 1) for x in seeds))
        )
        shards = split({**inputs, "return_state": True} if stateful else inputs, cut)
        results, found = zip(
            *pool.run(rank_jobs.both_passes, [(name, *own) for own in zip(shards, own_seeds)])
        )
        for index, parts in enumerate(zip(*map(tensors_in, results))):
            for result in parts if stateful and index else [torch.cat(parts, 1)]:
                assert_close(result, wanted[index], TOLERANCE[dtype], name=f"result {index}, cut {cut}")
        for argument, gradient in join(found).items():
            label = f"gradient of {argument}, cut {cut}"
            assert_close(gradient, wanted_gradients[argument], GRADIENT_TOLERANCE[dtype], name=label)


def latent_inputs(lengths, dtype=torch.float32):
    axes, cu_seqlens = token_axes(lengths)
    q, kv = torch.randn(*axes, 3, 24).to(dtype), torch.randn(*axes, 24).to(dtype)
    return {"q": q, "kv": kv, "cu_seqlens": cu_seqlens, "scale": 0.3, "value_dim": 16}


def with_flat_cache(op, name="kv"):
    """Lets an op take rows that are packed like its queries."""

    def run(cu_seqlens, **inputs):
        if cu_seqlens is None:
            return op(**inputs)
        lengths = cu_seqlens.diff()
        pad = partial(torch.nn.utils.rnn.pad_sequence, batch_first=True)
        cache = map_tensors(lambda rows: pad(rows[0].split(lengths.tolist())), inputs[name])
        return op(**{**inputs, name: cache}, cu_seqlens=cu_seqlens, seq_lens=lengths)

    return run


@every_batch
def test_kda(pool, lengths):
    inputs = kda_inputs(lengths, key_dim=16, value_dim=24, gate=0.03, state=True)
    check(pool, "kda", inputs, stateful=True)


@pytest.mark.parametrize(
    "options", [{"per_head": True, "group": 2}, {"gate": 3.0}, {"dtype": torch.bfloat16}], ids=str
)
def test_kda_variants(pools, options):
    inputs = {**kda_inputs([5, 35], **options), "qk_l2norm": True, "scale": 0.7}
    check(pools(3), "kda", inputs, stateful=True)


def test_kda_without_states_on_views(pool):
    inputs = as_views(kda_inputs((1, 40), gate=0.03), "stepped")
    check(pool, "kda", inputs, one_process=lambda **tensors: hybridattn.kda(**tensors)[0])


def test_random_packings_and_cuts(pools):
    choose = random.Random(0)

    def parts(count):
        return [b - a for a, b in pairwise([0, *sorted(choose.choices(range(13), k=count - 1)), 12])]

    for _ in range(12):
        lengths, cuts = parts(choose.randint(1, 6)), [parts(4)]
        check(pools(4), "kda", kda_inputs(lengths, key_dim=8, value_dim=8, state=True), cuts, stateful=True)
        check(pools(4), "causal_conv1d", conv_inputs(lengths, history=True), cuts, stateful=True)


@pytest.mark.parametrize("cut", [[128, 128], [128, 0, 128], [1, 254, 0, 1]], ids=str)
def test_each_head_decays_by_its_own_gates_in_the_backward_pass(pools, cut):
    key = torch.eye(8)[0].expand(1, 256, 2, 8)
    g = torch.tensor([0, -0.01]).expand(1, 256, 2)
    beta, seed = torch.zeros(1, 256, 2), torch.zeros(1, 256, 2, 8)
    beta[:, 0], seed[:, 255, :, 0] = 1, 1
    shards = split({"q": key, "k": key, "v": torch.ones_like(key), "g": g, "beta": beta, "scale": 1}, cut)
    jobs = [("kda", own, [own_seed]) for own, own_seed in zip(shards, seed.split(cut, 1))]
    (_, found), *_ = pools(len(cut)).run(rank_jobs.both_passes, jobs)
    assert_close(found["v"][0, 0, :, 0], [1, 0.078082])


def test_ranks_may_train_on_different_results(pools):
    inputs = kda_inputs((1, 40), gate=0.03)
    out_seed, state_seed = torch.randn(1, 40, 2, 32), torch.randn(1, 2, 32, 32)
    out_seed[:, :20] = 0
    seeds = [[None, state_seed], [out_seed[:, 20:], None]]
    shards = split({**inputs, "return_state": True}, [20, 20])
    _, found = zip(*pools(2).run(rank_jobs.both_passes, [("kda", *own) for own in zip(shards, seeds)]))
    wanted = gradients(hybridattn.kda, widen(inputs), [out_seed, state_seed])
    assert_close(join(found).values(), wanted.values(), 1e-4)


@every_batch
def test_convolution(pool, lengths):
    check(pool, "causal_conv1d", conv_inputs(lengths, history=True), stateful=True)


@pytest.mark.parametrize("taps", [1, 7])
def test_convolution_halo_of_any_width(pools, taps):
    check(pools(4), "causal_conv1d", conv_inputs((1, 8), taps=taps), [[2, 1, 2, 3]], stateful=True)


@every_batch
def test_mla(pool, lengths):
    check(pool, "mla", latent_inputs(lengths), one_process=with_flat_cache(hybridattn.mla))


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
def test_mla_with_pairs_window_sinks_and_lse(pools, dtype):
    inputs = {**latent_inputs([9, 31], dtype), "window": 12, "sinks": torch.randn(3), "return_lse": True}
    inputs["kv"] = inputs["kv"].split([16, 8], -1)
    check(pools(3), "mla", inputs, one_process=with_flat_cache(hybridattn.mla))


@every_batch
def test_sparse_mla(pool, lengths):
    inputs = latent_inputs(lengths)
    inputs |= {"indices": torch.randint(-1, 12, (*inputs["q"].shape[:2], 5)), "block_size": 3}
    check(pool, "sparse_mla", inputs, one_process=with_flat_cache(hybridattn.sparse_mla))


@every_batch
@pytest.mark.parametrize("form", [None, "absorbed", "expanded"])
def test_latent_attention(pools, lengths, form):
    inputs = without(latent_inputs(lengths), "value_dim")
    q_nope, q_rope = inputs.pop("q").split([16, 8], -1)
    inputs |= {"q_nope": q_nope[..., :12], "q_rope": q_rope, "form": form}
    inputs |= {"key_up": torch.randn(3, 12, 16) / 4, "value_up": torch.randn(3, 8, 16) / 4}
    check(pools(4), "latent_attention", inputs, one_process=with_flat_cache(latent_attention))


@every_batch
def test_index_topk(pool, lengths):
    axes, cu_seqlens = token_axes(lengths)
    q, k, weights = (torch.randint(-3, 4, (*axes, *shape)).float() for shape in ((4, 16), (16,), (4,)))
    inputs = {"q": q, "k": k, "weights": weights, "topk": 4, "block_size": 2, "cu_seqlens": cu_seqlens}
    wanted = with_flat_cache(hybridattn.index_topk, "k")(**widen(inputs))
    for cut in CUTS[pool.size]:
        found = pool.run(rank_jobs.forward, [("index_topk", own) for own in split(inputs, cut)])
        assert torch.equal(torch.cat(found, 1), wanted)


def test_indexer_training_on_gathered_keys(pools):
    inputs = {"q": torch.randn(1, 40, 16, 8), "k": torch.randn(1, 40, 8), "weights": torch.randn(1, 40, 16)}
    wanted = gradients(
        partial(rank_jobs.indexer_loss, cu_seqlens=None, sharded=False), widen(inputs), [torch.ones(())]
    )
    for cu_seqlens in (None, bounds([40])):
        shards = split({**inputs, "cu_seqlens": cu_seqlens}, [17, 0, 23])
        found = pools(3).run(rank_jobs.indexer_gradients, [(own,) for own in shards])
        assert_close(join(found).values(), wanted.values(), 1e-4)


def test_a_checkpointed_stack_under_autocast_trains_and_repeats(pool):
    inputs, seed = {"x": torch.randn(1, 40, 48), "taps": torch.randn(48, 4) / 2}, torch.randn(1, 40, 48)
    wanted = gradients(partial(rank_jobs.hybrid_stack, hybridattn), widen(inputs), [seed])
    cut = CUTS[pool.size][1]
    jobs = [(own, [own_seed]) for own, own_seed in zip(split(inputs, cut), seed.split(cut, 1))]
    found = pool.run(rank_jobs.stack_gradients, jobs)
    assert_close(join(found).values(), wanted.values(), 1e-4)
    assert_same_bits(pool.run(rank_jobs.stack_gradients, jobs), found)


@pytest.mark.parametrize("lengths", [(1, 6), [2, 4]], ids=str)
def test_empty_shards_get_gradients_too_so_that_all_ranks_can_reduce_them(pools, lengths):
    latent = without(latent_inputs(lengths), "value_dim")
    up = {"key_up": torch.randn(3, 24, 24), "value_up": torch.randn(3, 8, 24)}
    calls = {
        "kda": kda_inputs(lengths, state=True),
        "causal_conv1d": conv_inputs(lengths, history=True),
        "mla": {**latent, "value_dim": 16, "sinks": torch.randn(3)},
        "latent_attention": {**without(latent, "q"), "q_nope": latent["q"], "q_rope": None, **up},
    }
    for name, inputs in calls.items():
        jobs = [(name, own) for own in split(inputs, [0, 3, 3, 0])]
        assert pools(4).run(rank_jobs.missing_gradients, jobs) == [[]] * 4


def cache_shares(sequences, ranks):
    """Each rank's paged cache. The first sequence leaves rank 0 nothing, and the last rank ends them all."""
    edges = [[0, 4, 8][: ranks - 1], [6, 8, 12][: ranks - 1]]
    shares = zip(*(rows.tensor_split(at) for rows, at in zip(sequences, edges)))
    return [lay_out(list(own), page_size=4) for own in shares]


@pytest.mark.parametrize("queries", [1, 3])
def test_decode_over_a_sharded_cache(pool, queries):
    sequences = [torch.randn(15, 24), torch.randn(22, 24)]
    shared = {"q": torch.randn(2, queries, 3, 24), "scale": 0.3, "value_dim": 16, "sinks": torch.randn(3)}
    shared["return_lse"] = True
    kv, layout = lay_out(sequences)
    wanted = exact("mla", {**shared, "kv": kv, **layout})
    shares = [{**shared, "kv": kv, **layout} for kv, layout in cache_shares(sequences, pool.size)]
    for order, newest_rank in ((shares, -1), (shares[::-1], 0)):
        found = pool.run(
            rank_jobs.forward, [("mla_decode", {**own, "newest_rank": newest_rank}) for own in order]
        )
        assert_close(found[0], wanted)
        assert_same_bits(found[1:], found[:1] * (pool.size - 1))


def test_decode_gradients(pools):
    inputs = {"q": torch.randn(1, 2, 3, 24), "kv": torch.randn(1, 9, 24), "scale": 0.3, "value_dim": 16}
    seeds = torch.randn(3, 1, 2, 3, 16)
    shares = inputs["kv"].split([4, 0, 5], 1)
    jobs = [("mla_decode", {**inputs, "kv": kv}, [seed]) for kv, seed in zip(shares, seeds)]
    _, found = zip(*pools(3).run(rank_jobs.both_passes, jobs))
    wanted = gradients(hybridattn.mla, widen(inputs), [seeds.sum(0)])
    assert_close(sum(own["q"] for own in found), wanted["q"], 1e-4)
    assert_close(torch.cat([own["kv"] for own in found], 1), wanted["kv"], 1e-4)


@pytest.mark.parametrize(("topk", "block_size"), [(5, 1), (3, 2), (30, 1)])
def test_sparse_decode_selects_across_ranks(pool, topk, block_size):
    whole = {**indexer_inputs((2, 2), [15, 22], topk, width=16), "block_size": block_size}
    attention = {"q": torch.randn(2, 2, 3, 16), "scale": 0.2, "value_dim": 8, "block_size": block_size}
    selection = exact("index_topk", whole)
    layout = {"kv": whole["k"], "seq_lens": whole["seq_lens"]}
    wanted = exact("sparse_mla", {**attention, **layout, "indices": selection})
    shares = cache_shares([whole["k"][0, :15], whole["k"][1, :22]], pool.size)
    jobs = [({**whole, "k": k, **layout}, {**attention, "kv": k, **layout}) for k, layout in shares]
    indices, outputs = zip(*pool.run(rank_jobs.select_and_attend, jobs))
    assert_close(outputs, [wanted] * pool.size)
    assert torch.equal(sum((own >= 0).sum(-1) for own in indices), (selection >= 0).sum(-1))
    assert all(
        ((own[..., 1:] > own[..., :-1]) & (own[..., :-1] >= 0) | (own[..., 1:] == -1)).all()
        for own in indices
    )


def test_kda_sends_one_map_whatever_the_length(pools):
    one_map = 4 * 2 * 32 * (32 + 32)
    for tokens in (30, 600):
        jobs = [("kda", own) for own in split(kda_inputs((1, tokens)), [tokens // 3] * 3)]
        assert pools(3).run(rank_jobs.bytes_sent, jobs) == [[16, one_map, 3 * one_map]] * 3


def test_the_expanded_form_sends_latents_only(pools):
    inputs = {"q_nope": torch.randn(1, 40, 8, 16), "q_rope": None, "kv": torch.randn(1, 40, 16), "scale": 1}
    inputs |= {"key_up": torch.randn(8, 16, 16), "value_up": torch.randn(8, 16, 16), "form": "expanded"}
    sent = pools(2).run(rank_jobs.bytes_sent, [("latent_attention", own) for own in split(inputs, [20, 20])])
    assert sent == [[16, 4 * 20 * 16, 4 * 40 * 16]] * 2


def test_a_subgroup_leaves_other_ranks_out(pools):
    inputs = kda_inputs((1, 40))
    first, second = split(inputs, [25, 15])
    found = pools(3).attempt(rank_jobs.in_subgroup, [([1, 2], "kda", own) for own in (first, first, second)])
    assert "not a member" in str(found[0])
    assert_close(torch.cat([found[1][0], found[2][0]], 1), exact("kda", inputs)[0])


@pytest.mark.parametrize(("config", "device"), [("cuda:gloo", "cuda"), ("cuda:gloo,cpu:gloo", "cpu")])
def test_ranks_agree_on_a_device_that_their_group_can_send_from(pools, config, device):
    assert pools(2).run(rank_jobs.header_device, [(config,)] * 2) == [[device]] * 2


def test_shard_covers_the_tokens_in_order(pool):
    tokens = torch.arange(7)[None]
    assert torch.equal(torch.cat(pool.run(rank_jobs.shard, [(tokens,)] * pool.size), 1), tokens)


def test_a_call_without_a_process_group_says_what_to_do():
    with pytest.raises(RuntimeError, match="init_process_group"):
        hybridattn.distributed.kda(**kda_inputs((1, 4)))


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda own: {"v": own["v"][..., :16]}, r"disagree on v: rank 0 has .*32\].* rank 1 has .*16\]"),
        (lambda own: {name: own[name].half() for name in "qkv"}, "disagree on q"),
        (lambda own: {"cu_seqlens": ints([0, 5, 12])}, r"disagree on cu_seqlens.*\[0, 5, 12\]"),
        (lambda own: {"return_state": True}, "disagree on return_state"),
        (lambda own: {"g": own["g"].requires_grad_()}, "disagree on g.*with a gradient"),
        (lambda own: {"beta": own["beta"][:, :1]}, "beta has 1 tokens"),
        (lambda own: {"q": None}, "q must be a tensor"),
        (lambda own: {"backend": "tpu"}, "backend must be"),
        (
            lambda own: {name: own[name][:, :1] for name in ("q", "k", "v", "g", "beta")},
            "cu_seqlens must run",
        ),
    ],
)
def test_one_rank_out_of_step_is_an_error_on_all(pools, change, message):
    inputs = kda_inputs([7, 5])
    good, bad = split(inputs, [4, 4, 4]), split(inputs, [4, 4, 4])
    bad[1] |= change(bad[1])
    for error in pools(3).attempt(rank_jobs.forward, [("kda", own) for own in bad]):
        with pytest.raises((ValueError, TypeError, RuntimeError), match=message):
            raise error
    found = pools(3).run(rank_jobs.forward, [("kda", own) for own in good])
    assert_close(torch.cat([out for out, _ in found], 1), exact("kda", inputs)[0])


def test_different_functions_and_a_bad_page_are_errors_on_all(pools):
    errors = pools(2).attempt(
        rank_jobs.forward, [("kda", kda_inputs((1, 4))), ("mla", latent_inputs((1, 4)))]
    )
    assert all("disagree on the function" in str(error) for error in errors)
    good = {**latent_inputs((1, 1)), "seq_lens": ints([1]), "page_table": ints([[0]])}
    jobs = [("mla_decode", own) for own in (good, {**good, "page_table": ints([[9]])})]
    theirs, ours = pools(2).attempt(rank_jobs.forward, jobs)
    assert "failed on rank 1" in str(theirs) and "page_table[0, 0] is 9" in str(theirs)
    assert isinstance(ours, ValueError)


@pytest.mark.parametrize("when", ["before the call", "before the backward pass"])
def test_a_rank_that_dies_is_an_error_and_not_a_hang(tmp_path, when):
    pool = RankPool(2, tmp_path)
    shards = split(kda_inputs((1, 8)), [4, 4])
    pool.run(rank_jobs.forward, [("kda", own) for own in shards])
    survivor, dead = pool.attempt(rank_jobs.die_or_train, [(shards[0], False, when), (shards[1], True, when)])
    pool.close()
    assert isinstance(survivor, RuntimeError) and isinstance(dead, EOFError)
