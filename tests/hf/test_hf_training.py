"""Training a patched model, and packed batches."""

import copy
import pickle
from itertools import pairwise

import pytest
import torch
from hf_models import ALL, MAIN, assert_same, build_pair, padding, prompts, shared_pair
from support import ops_called, relative_error

import hybridattn

BOUNDS = (0, 13, 14, 31, 40)


def packed_positions(bounds):
    return torch.cat([torch.arange(end - start) for start, end in pairwise(bounds)])[None]


def separately(model, ids, bounds):
    return torch.cat([model(ids[:, start:end]).logits for start, end in pairwise(bounds)], 1)


@pytest.mark.parametrize("name", ALL)
@torch.no_grad()
def test_packed_sequences_do_not_leak(name):
    stock, patched = shared_pair(name)
    ids, bounds = prompts(1, BOUNDS[-1]), torch.tensor(BOUNDS, dtype=torch.int32)
    expected = separately(stock, ids, BOUNDS)
    positions = packed_positions(BOUNDS)
    assert_same(patched(ids, position_ids=positions).logits, expected)
    assert_same(
        patched(ids, position_ids=positions, cu_seq_lens_q=bounds, cu_seq_lens_k=bounds).logits, expected
    )


@pytest.mark.parametrize("name", ["kimi_linear", "deepseek_v32"])
@torch.no_grad()
def test_boundaries_alone_separate_sequences(name):
    stock, patched = shared_pair(name)
    ids, bounds = prompts(1, 15), (0, 6, 6, 8, 15)
    logits = patched(ids, attention_mask=torch.ones_like(ids), cu_seq_lens_q=torch.tensor(bounds)).logits
    assert_same(logits, separately(stock, ids, sorted(set(bounds))))


@pytest.mark.parametrize("name", MAIN)
@torch.no_grad()
def test_each_row_of_a_batch_may_be_packed(name):
    stock, patched = shared_pair(name)
    ids, rows = prompts(2, 22), [(0, 22), (0, 3, 22)]
    logits = patched(ids, position_ids=torch.cat([packed_positions(row) for row in rows])).logits
    assert_same(logits, torch.cat([separately(stock, ids[n, None], row) for n, row in enumerate(rows)]))


@pytest.mark.parametrize("name", ["kimi_linear", "qwen3_5", "glm5_next"])
@torch.no_grad()
def test_packed_sequences_do_not_leak_on_the_stock_path_either(name):
    stock, patched = (model.double() for model in build_pair(name, experts_implementation="eager"))
    ids = prompts(1, BOUNDS[-1])
    assert_same(patched(ids, position_ids=packed_positions(BOUNDS)).logits, separately(stock, ids, BOUNDS))


def test_packing_that_cannot_be_honoured_is_refused():
    _, patched = shared_pair("qwen3_5")
    ids, bounds = prompts(1, 10), torch.tensor([0, 4, 10])
    with pytest.raises(ValueError, match="cannot share a cache"):
        patched(ids, cu_seq_lens_q=bounds, cache=patched(ids).cache)
    with pytest.raises(ValueError, match="cannot have padding"):
        patched(ids, cu_seq_lens_q=bounds, attention_mask=padding(ids, slice(1)))
    with pytest.raises(ValueError, match="position_ids must restart"):
        patched(ids, cu_seq_lens_q=bounds, position_ids=torch.arange(10)[None])
    with pytest.raises(ValueError, match="cu_seq_lens_q must rise"):
        patched(ids, cu_seq_lens_q=bounds[:2])


def gradients(model, loss):
    model.zero_grad()
    loss.backward()
    return {name: p.grad.clone() for name, p in model.named_parameters() if p.grad is not None}


def errors_by_name(actual, expected):
    assert actual.keys() == expected.keys()
    # A gradient whose terms all but cancel is mostly rounding, so it is measured against the largest.
    floor = 1e-3 * max(float(x.norm()) for x in expected.values())
    return {name: relative_error(actual[name], x, floor / x.numel() ** 0.5) for name, x in expected.items()}


@pytest.mark.parametrize("checkpointing", [None, "reentrant", "non-reentrant"])
@pytest.mark.parametrize("name", [*MAIN, "hy_v4", "gpt_oss"])
def test_gradients_match(name, checkpointing):
    stock, patched = (model.train() for model in build_pair(name))
    if checkpointing:
        patched.activation_checkpointing_enable({"use_reentrant": checkpointing == "reentrant"})
    ids = prompts()
    mask = padding(ids, slice(15, None))
    batch = {"attention_mask": mask, "labels": ids.masked_fill(mask == 0, -100), "use_cache": False}
    errors = errors_by_name(*(gradients(model, model(ids, **batch).loss) for model in (patched, stock)))
    assert max(errors.values()) < 1e-4, errors


@pytest.mark.parametrize(
    "keywords",
    [{}, {"num_items_in_batch": torch.tensor(7)}, {"shift_labels": prompts().flip(1)}, {"ignore_index": 5}],
    ids=lambda keywords: "".join(keywords),
)
@torch.no_grad()
def test_the_loss_is_stocks(keywords):
    (stock, patched), labels = shared_pair("llama"), prompts()
    labels[0, 3] = keywords.get("ignore_index", -100)
    inputs = {"logits": stock(prompts()).logits, "labels": labels, "vocab_size": stock.config.vocab_size}
    assert_same(patched.loss_function(**inputs, **keywords), stock.loss_function(**inputs, **keywords))
    assert "hybridattn::cross_entropy" in ops_called(lambda: patched.loss_function(**inputs, **keywords))


@pytest.mark.parametrize("change", ["type", "function", "cross_entropy"])
@pytest.mark.parametrize("copy_of", [copy.deepcopy, lambda model: pickle.loads(pickle.dumps(model))])
@torch.no_grad()
def test_another_loss_is_honoured(change, copy_of, monkeypatch):
    (stock, patched), ids = map(copy_of, shared_pair("llama")), prompts()
    before = patched(ids, labels=ids).loss
    for model in (stock, patched):
        if change == "type":
            model.loss_type = "ForMaskedLM"
        elif change == "function":
            model.loss_function = lambda logits, **_: logits.mean()
        else:
            monkeypatch.setattr(torch.nn.functional, "cross_entropy", lambda logits, *_, **__: logits.mean())
    expected = stock(ids, labels=ids).loss
    assert abs(expected - before) > 1e-3
    assert_same(patched(ids, labels=ids).loss, expected)
    assert vars(hybridattn.unpatch(patched)).keys() == vars(stock).keys()


@pytest.mark.parametrize("name", ["kimi_linear", "glm_moe_dsa"])
def test_packed_gradients_are_the_sum_of_each_sequences(name):
    stock, patched = (model.train() for model in build_pair(name))
    ids = prompts(1, BOUNDS[-1])
    actual = gradients(patched, patched(ids, position_ids=packed_positions(BOUNDS)).logits.square().mean())
    errors = errors_by_name(actual, gradients(stock, separately(stock, ids, BOUNDS).square().mean()))
    assert max(errors.values()) < 1e-4, errors


@pytest.mark.parametrize("name", MAIN)
def test_autocast_gradients_are_as_close_to_float32_as_stock_ones(name):
    stock, patched = (model.train() for model in build_pair(name))
    ids = prompts(8, 8)

    def flat_gradient(model, autocast):
        with torch.autocast("cpu", torch.bfloat16, enabled=autocast):
            loss = model(ids, labels=ids).loss
        return torch.cat([x.flatten() for x in gradients(model, loss).values()])

    exact = flat_gradient(stock, False)
    # Both errors are rounding noise of the same matmuls, so they are alike but not ordered.
    assert (flat_gradient(patched, True) - exact).norm() < 1.5 * (flat_gradient(stock, True) - exact).norm()


@pytest.mark.parametrize("name", ["kimi_linear", "qwen3_5", "deepseek_v32"])
def test_thirty_steps_follow_the_stock_loss_curve(name):
    ids = prompts(2, 16)

    def curve(model):
        optimiser, losses = torch.optim.AdamW(model.train().parameters(), lr=1e-3), []
        for _ in range(30):
            loss = model(ids, labels=ids).loss
            loss.backward()
            optimiser.step()
            optimiser.zero_grad()
            losses.append(loss.detach())
        return torch.stack(losses)

    expected, actual = map(curve, build_pair(name))
    assert expected[-1] < expected[0] / 2
    torch.testing.assert_close(actual, expected, rtol=1e-3, atol=0)


@pytest.mark.parametrize("name", ["llama", "kimi_linear"])
def test_checkpointed_layers_are_computed_again_in_the_backward_pass(name):
    model, ids, calls = build_pair(name)[1].train(), prompts(), []
    model.activation_checkpointing_enable()
    for layer in model.model.layers:
        layer.input_layernorm.register_forward_hook(lambda *_: calls.append(None))
    model(ids, labels=ids, use_cache=False).loss.backward()
    assert len(calls) == 2 * len(model.model.layers)
