import dataclasses

import numpy as np
import pytest
import torch
from serving.tiny_hybrid import TinyHybrid, kda_layer, mla_layer, tensors_of

from hybridattn.cache import DeltaSpec, HybridCache, LatentSpec, OutOfPagesError

TEXT = [(7 * i + i // 5) % 32 for i in range(40)]


@pytest.fixture
def model():
    return TinyHybrid("mla", "kda", "sparse")


def started(model, length, **options):
    cache = model.cache(**options)
    sequence = cache.add()
    if length:
        model.feed(cache, {sequence: TEXT[:length]})
    return cache, sequence


def test_a_batch_describes_prefill_and_decode_together(model):
    cache, old = started(model, 5)
    new = cache.add()
    with cache.step({new: [9, 8, 7], old: [6]}) as batch:
        model(batch.tokens, batch)
    assert batch.tokens.tolist() == [[9, 8, 7, 6]]
    assert batch.positions.tolist() == [[0, 1, 2, 5]]
    assert batch.cu_seqlens.tolist() == [0, 3, 4]
    assert batch.seq_lens.tolist() == [3, 6]
    assert batch.last_tokens.tolist() == [2, 3]
    assert batch.fresh.tolist() == [1, 0]
    assert batch.row_slots.tolist() == [8, 9, 10, 5]
    with pytest.raises(dataclasses.FrozenInstanceError):
        batch.seq_lens = None
    with pytest.raises(RuntimeError, match="step has ended"):
        model(batch.tokens, batch)


@pytest.mark.parametrize("kind", [tuple, np.array, torch.tensor, bytes])
def test_tokens_come_in_any_container(model, kind):
    cache = model.cache()
    sequence = cache.add(kind(TEXT[:9]))
    model.expect_fresh(model.feed(cache, {sequence: kind(TEXT[:9])})[sequence], TEXT[:9])
    assert cache.length(cache.add(TEXT[:9])) == 8


@pytest.mark.parametrize("first_token", [[3], [3, 4, 5]])
def test_a_new_sequence_sees_nothing_of_what_the_cache_held(model, first_token):
    cache = model.cache()
    for tensor in tensors_of(cache):
        tensor.fill_(torch.nan)
    model.serve(cache, first_token)


def test_forks_share_pages_until_they_write(model):
    cache, parent = started(model, 10, pages=5)
    family = [parent, cache.fork(parent), cache.fork(parent)]
    assert cache.usage.held_pages == 3
    # Exactly enough room: the last to write keeps the shared page.
    outputs = model.feed(cache, {sequence: [sequence] for sequence in family})
    assert cache.usage.held_pages == 5
    for sequence, out in outputs.items():
        model.expect_fresh(out, [*TEXT[:10], sequence])


def test_a_step_that_does_not_fit_evicts_and_copies_nothing(model):
    cache, parent = started(model, 6, pages=4)
    model.serve(cache, [0] * 5)
    fork, before = cache.fork(parent), cache.usage
    with pytest.raises(OutOfPagesError, match="needs 3 more pages, but 2 are"):
        model.feed(cache, {fork: [1], parent: [2] * 7})
    assert cache.usage == before
    assert model.serve(cache, [0] * 5) == 4


# The drafts start inside a page, at a page's end, and at the start of the sequence.
@pytest.mark.parametrize(("cached", "certain"), [(5, 1), (6, 2), (6, 0), (0, 0), (0, 3)])
@pytest.mark.parametrize("kept", range(5))
def test_any_prefix_of_the_drafts_can_be_kept(model, cached, certain, kept):
    cache, sequence = started(model, cached, max_drafts=4)
    model.feed(cache, {sequence: TEXT[cached : cached + certain + 4]}, drafts={sequence: 4})
    cache.rollback({sequence: 4 - kept})
    tokens = TEXT[: cached + certain + kept]
    assert cache.length(sequence) == len(tokens)
    for token in 31, 30:
        tokens = [*tokens, token]
        model.expect_fresh(model.feed(cache, {sequence: [token]})[sequence], tokens)
    assert model.serve(cache, [*tokens, 0]) == len(tokens) // 4 * 4


def test_forks_of_a_speculating_sequence_roll_back_apart(model):
    cache, parent = started(model, 4, max_drafts=3)
    model.feed(cache, {parent: TEXT[4:7]}, drafts={parent: 3})
    kept = {parent: 1, cache.fork(parent): 2, cache.fork(parent): 3}
    cache.rollback({sequence: 3 - count for sequence, count in kept.items()})
    for sequence, out in model.feed(cache, dict.fromkeys(kept, (31,))).items():
        model.expect_fresh(out, [*TEXT[: 4 + kept[sequence]], 31])
    assert model.serve(cache, [*TEXT[:7], 31, 0]) == 8


def test_writing_behind_a_rollback_spares_whoever_reused_the_rejected_page(model):
    cache, sequence = started(model, 5, max_drafts=3)
    model.feed(cache, {sequence: TEXT[5:8]}, drafts={sequence: 3})
    other = cache.add(TEXT[:9])
    cache.rollback({sequence: 2})
    outputs = model.feed(cache, {sequence: [31], other: TEXT[8:9]})
    model.expect_fresh(outputs[sequence], [*TEXT[:6], 31])
    model.expect_fresh(outputs[other], TEXT[:9])


def test_rollback_in_bfloat16_restores_the_state_to_float32_precision():
    model = TinyHybrid("kda", dtype=torch.bfloat16)
    model.layers[0].forget_gate.A_log.fill_(3)
    cache = model.cache(max_drafts=4)
    drafted, plain = cache.add(), cache.add()
    model.feed(cache, {drafted: TEXT[:7], plain: TEXT[:5]}, drafts={drafted: 4})
    cache.rollback({drafted: 2})
    with cache.step({drafted: [1], plain: [1]}) as batch:
        for pool in cache.layers[0].states, cache.layers[0].histories:
            torch.testing.assert_close(*pool[batch.state_slots], rtol=1e-5, atol=1e-7)
        model(batch.tokens, batch)


def test_only_the_latest_drafts_can_be_taken_back_and_only_once(model):
    cache, first = started(model, 5, max_drafts=3)
    second = cache.fork(first)
    model.feed(cache, {first: TEXT[5:9], second: TEXT[5:9]}, drafts={first: 3})
    with pytest.raises(ValueError, match=f"sequence {second}: it has 0 drafts"):
        cache.rollback({first: 1, second: 1})
    assert cache.length(first) == 9
    cache.rollback({first: 1})
    with pytest.raises(ValueError, match="it has 0 drafts"):
        cache.rollback({first: 1})


def test_footprint_at_real_sizes():
    latent = LatentSpec(latent_dim=512, rope_dim=64, expanded_dim=32832)
    delta = DeltaSpec(heads=32, key_dim=128, value_dim=128)
    state = 4 * (32 * 128 * 128 + 3 * 3 * 32 * 128)

    def footprint(*layers, **options):
        options = {"pages": 10, "max_sequences": 2, "dtype": torch.bfloat16, "device": "meta", **options}
        return HybridCache(layers, **options).footprint

    assert footprint(latent, delta) == (1152, 65664, state, state, 640 * 1152 + 6 * state)
    assert footprint(latent, fp8=True).per_token == 656
    assert footprint(dataclasses.replace(latent, index_dim=128)).per_token == 1152 + 256
    # A draft token costs a twentieth of a state.
    assert footprint(delta, max_drafts=8).per_sequence < (2 + 8 / 20) * state


def test_the_footprint_is_what_is_allocated(model):
    cache = model.cache(max_drafts=2, checkpoints=3)
    token, expanded, sequence, checkpoint, total = cache.footprint
    assert total == sum(x.nbytes for x in tensors_of(cache)) == 64 * token + 4 * sequence + 3 * checkpoint
    assert expanded == 8 * (2 * (3 * (5 + 3) + 6) + 8)


@pytest.mark.parametrize("form", ["absorbed", "expanded"])
def test_fp8_pages_stay_near_the_exact_result(form):
    model = TinyHybrid(mla_layer(latent_dim=32, form=form), dtype=torch.float32)
    cache, parent = started(model, 10, fp8=True)
    assert cache.layers[0].rows.shape[2] == 32 + 4 + 2 * 6
    sequence = cache.fork(parent)
    inputs = model.embedding(torch.tensor(TEXT[10:]))
    out, exact = model.feed(cache, {sequence: TEXT[10:]})[sequence], model.alone(TEXT)[10:]
    assert 1e-3 < (out - exact).norm() / (exact - inputs).norm() < 0.04


def test_buffers_keep_their_addresses_and_pad_every_step(model):
    cache = model.cache(max_drafts=2)
    buffers = cache.buffers(tokens=8, sequences=2, max_length=12)
    with cache.step({}, buffers=buffers) as captured:
        model(captured.tokens, captured)
        layers = [captured.layer(index) for index in range(3)]
    assert not any(tensor.any() for tensor in tensors_of(cache))

    def replay():
        # Like a graph, it knows only the tensors of the captured batch.
        x = model.embedding(captured.tokens)
        for layer, layer_cache in zip(model.layers, layers):
            x = x + layer(x, cache=layer_cache)
        return x[0]

    a, b = cache.add(), cache.add()
    with cache.step({a: TEXT[:5], b: TEXT[5:8]}, drafts={a: 2}, buffers=buffers):
        model.expect_fresh(replay()[5:], TEXT[5:8])
    cache.rollback({a: 1})
    with cache.step({a: [1]}, buffers=buffers):
        model.expect_fresh(replay()[:1], [*TEXT[:4], 1])
    for tokens, lacking in ({a: TEXT[:9]}, "9 tokens"), ({a: TEXT[:8]}, "4 pages"):
        with pytest.raises(ValueError, match=f"room for {lacking}"):
            model.feed(cache, tokens, buffers=buffers)
    with pytest.raises(ValueError, match="another cache"):
        model.feed(model.cache(), {}, buffers=buffers)


def test_a_step_that_fails_before_any_state_changed_is_undone(model):
    cache, sequence = started(model, 5)
    before = cache.usage
    with pytest.raises(ValueError, match="x must have shape"), cache.step({sequence: [0] * 9}) as batch:
        x = model.layers[0](model.embedding(batch.tokens), cache=batch.layer(0))
        model.layers[1](x[:, :3], cache=batch.layer(1))
    assert cache.usage == before
    model.expect_fresh(model.feed(cache, {sequence: TEXT[5:9]})[sequence], TEXT[:9])


def test_a_step_that_skips_a_layer_is_refused_and_never_reused(model):
    cache, sequence = started(model, 5)
    with pytest.raises(RuntimeError, match=r"batch.layer\(0\)"), cache.step({sequence: TEXT[5:9]}) as batch:
        model.layers[1](model.embedding(batch.tokens), cache=batch.layer(1))
    with pytest.raises(RuntimeError, match="lost its state"):
        model.feed(cache, {sequence: [1]})
    cache.free(sequence)
    assert model.serve(cache, TEXT[:9]) == 4


def test_a_cache_made_in_inference_mode_works_in_and_outside_it(model):
    with torch.inference_mode():
        cache = model.cache()
        model.serve(cache, TEXT[:9])
    assert model.serve(cache, TEXT[:12]) == 8


def test_the_cache_cannot_change_inside_a_step(model):
    cache, sequence = started(model, 5)
    with cache.step({sequence: [1]}) as batch:
        with pytest.raises(RuntimeError, match="free cannot be called inside a step"):
            cache.free(sequence)
        model(batch.tokens, batch)


@pytest.mark.parametrize(
    ("tokens", "drafts", "error", "message"),
    [
        ({7: [1]}, None, KeyError, "no sequence 7"),
        ([1], None, TypeError, "must map sequences"),
        ({0: []}, None, ValueError, "no token for sequence 0"),
        ({0: 5}, None, TypeError, "tokens must be flat lists"),
        ({0: [1.5]}, None, TypeError, "tokens must be flat lists"),
        ({0: torch.tensor([[1]])}, None, TypeError, "tokens must be flat lists"),
        ({0: [2**31]}, None, OverflowError, "32-bit"),
        ({0: [1]}, {0: 2}, ValueError, "has 1 new tokens"),
        ({0: [1]}, {0: -1}, ValueError, "must not be negative"),
        ({0: [1]}, {3: 1}, ValueError, "not in tokens"),
        ({0: [1, 2, 3]}, {0: 3}, ValueError, "max_drafts is 2"),
    ],
)
def test_a_bad_step_names_its_fault_and_changes_nothing(model, tokens, drafts, error, message):
    cache, sequence = started(model, 4, max_drafts=2)
    before = cache.usage
    with pytest.raises(error, match=message):
        model.feed(cache, tokens, drafts=drafts)
    assert (cache.usage, cache.length(sequence)) == (before, 4)


def test_a_freed_id_never_names_another_sequence(model):
    cache, sequence = started(model, 0)
    cache.free(sequence)
    cache.add()
    with pytest.raises(KeyError, match="no sequence"):
        cache.free(sequence)


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"pages": 0}, ValueError, "pages must be at least 1"),
        ({"pages": 2**29}, ValueError, "below 2"),
        ({"checkpoints": -1}, ValueError, "checkpoints must not be negative"),
        ({"checkpoint_interval": 6}, ValueError, "no multiple of the page_size"),
        ({"dtype": torch.float8_e4m3fn}, TypeError, "fp8=True"),
        ({"fp8": True}, ValueError, "multiple of 16"),
    ],
)
def test_bad_options_are_refused(model, options, error, message):
    with pytest.raises(error, match=message):
        model.cache(**options)


def test_a_layer_refuses_a_cache_made_for_another(model):
    cache, sequence = started(model, 0)
    for layer, index in (kda_layer(), 0), (kda_layer(heads=1), 1), (mla_layer(rope_dim=4, latent_dim=9), 0):
        with pytest.raises(ValueError, match="this layer needs"), cache.step({sequence: [1]}) as batch:
            layer.double()(model.embedding(batch.tokens), cache=batch.layer(index))
