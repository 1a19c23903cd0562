"""Random lives of a small, often full cache, against recomputing every sequence from scratch."""

from collections import Counter

import pytest
import torch
from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import (
    RuleBasedStateMachine,
    initialize,
    invariant,
    precondition,
    rule,
    run_state_machine_as_test,
)
from serving.books import expect_balanced, poison_what_is_free
from serving.tiny_hybrid import TinyHybrid, gqa_layer, tensors_of

from hybridattn.cache import OutOfPagesError, OutOfSlotsError

PAGES, SEQUENCES, CHECKPOINTS, MAX_DRAFTS = 10, 3, 3, 3

# Two token ids make equal pages common.
runs = st.lists(st.integers(0, 1), min_size=1, max_size=7)
alive = precondition(lambda self: self.tokens)


class Machine(RuleBasedStateMachine):
    def __init__(self, model, seen, forgets):
        super().__init__()
        self.model, self.seen, self.forgets = model, seen, forgets
        self.tokens, self.drafts, self.history = {}, {}, [[]]

    @initialize(rows=st.sampled_from([3, 2, 1]), borrowing=st.booleans())
    def start(self, rows, borrowing):
        page_size = rows * max(getattr(layer, "every", 1) for layer in self.model.layers)
        step_tokens = 1 if borrowing else 7 * SEQUENCES
        self.cache = self.model.cache(
            pages=PAGES,
            page_size=page_size,
            max_sequences=SEQUENCES,
            checkpoints=CHECKPOINTS,
            checkpoint_interval=2 * page_size,
            max_drafts=MAX_DRAFTS,
            step_tokens=step_tokens,
        )
        self.buffers = None
        if not borrowing:
            self.buffers = self.cache.buffers(tokens=step_tokens, sequences=SEQUENCES, max_length=100)

    def pick(self, data):
        return data.draw(st.sampled_from(sorted(self.tokens)))

    def draw_step(self, data):
        new = data.draw(st.dictionaries(st.sampled_from(sorted(self.tokens)), runs, min_size=1))
        return new, {
            key: min(len(run), MAX_DRAFTS - data.draw(st.integers(0, MAX_DRAFTS))) for key, run in new.items()
        }

    def snapshot(self):
        lengths = {sequence: self.cache.length(sequence) for sequence in self.tokens}
        contents = [x.numpy().tobytes() for x in tensors_of(self.cache)]
        return self.cache.usage, lengths, contents, list(self.cache._pool.idle)

    def expect_full(self, error, call):
        before = self.snapshot()
        with pytest.raises(error):
            call()
        assert self.snapshot() == before
        self.seen[error.__name__] += 1

    def run(self, new, drafts=None, buffers=None):
        before = self.snapshot()
        try:
            outputs = self.model.feed(self.cache, new, drafts=drafts, buffers=buffers)
        except OutOfPagesError:
            assert self.snapshot() == before
            self.seen["OutOfPagesError"] += 1
            return
        for sequence, run in new.items():
            self.tokens[sequence] = self.tokens[sequence] + run
            self.drafts[sequence] = drafts[sequence] if drafts else 0
            self.history.append(self.tokens[sequence])
            self.model.expect_fresh(outputs[sequence], self.tokens[sequence])

    @rule(data=st.data(), tail=runs)
    def add(self, data, tail):
        earlier = data.draw(st.sampled_from(self.history[::-1]))
        prompt = earlier[: len(earlier) - data.draw(st.integers(0, 3))] + tail[:3]
        if len(self.tokens) == SEQUENCES:
            return self.expect_full(OutOfSlotsError, lambda: self.cache.add(prompt))
        sequence = self.cache.add(prompt)
        reused = self.cache.length(sequence)
        assert reused < len(prompt)
        self.seen["hit"] += reused > 0
        self.tokens[sequence], self.drafts[sequence] = prompt[:reused], 0
        if data.draw(st.booleans()):
            self.run({sequence: prompt[reused:]})

    @alive
    @rule(data=st.data(), fixed=st.booleans(), then=st.sampled_from(["fork", "roll back", "go on"]))
    def extend(self, data, fixed, then):
        self.run(*self.draw_step(data), self.buffers if fixed else None)
        if then == "fork":
            self.fork(data)
        elif then == "roll back":
            self.roll_back(data)

    @alive
    @rule(data=st.data())
    def roll_back(self, data):
        rejected = {}
        for sequence, tokens in self.tokens.items():
            limit = self.drafts[sequence] if self.forgets else len(tokens)
            rejected[sequence] = count = data.draw(st.integers(0, limit))
            self.seen["partial rollback"] += 0 < count < limit
            self.tokens[sequence], self.drafts[sequence] = tokens[: len(tokens) - count], 0
        self.cache.rollback(rejected)

    @alive
    @rule(data=st.data())
    def fork(self, data):
        source = self.pick(data)
        if len(self.tokens) == SEQUENCES:
            return self.expect_full(OutOfSlotsError, lambda: self.cache.fork(source))
        fork = self.cache.fork(source)
        self.tokens[fork], self.drafts[fork] = self.tokens[source], self.drafts[source]
        self.seen["fork"] += len(self.tokens[source]) > 0
        if data.draw(st.booleans()):
            self.roll_back(data)
        if data.draw(st.booleans()):
            self.run({source: [0], fork: [1]})

    @alive
    @rule(data=st.data())
    def free(self, data):
        sequence = self.pick(data)
        self.cache.free(sequence)
        del self.tokens[sequence]

    @rule(data=st.data(), pages=st.integers(1, 3))
    def evict(self, data, pages):
        if self.tokens and not self.cache.usage.evictable_pages:
            self.free(data)
        expected = min(pages, self.cache.usage.evictable_pages)
        assert self.cache.evict(pages) == expected
        self.seen["eviction"] += expected > 0

    @alive
    @rule(data=st.data())
    def exhaust(self, data):
        usage, sequence = self.cache.usage, self.pick(data)
        too_many = [0] * (usage.free_pages + usage.evictable_pages + 1) * self.cache.page_size
        self.expect_full(OutOfPagesError, lambda: self.model.feed(self.cache, {sequence: too_many}))

    @alive
    @rule(data=st.data())
    def abandon_a_step(self, data):
        new, drafts = self.draw_step(data)
        held = self.cache.usage.held_pages
        with pytest.raises((InterruptedError, OutOfPagesError)), self.cache.step(new, drafts=drafts) as batch:
            if not self.cache._sizes.recurrent:
                self.model(batch.tokens, batch)  # Rows can be taken back even after they are written.
            raise InterruptedError
        assert self.cache.usage.held_pages == held

    @invariant()
    def nothing_leaks_and_nothing_free_is_needed(self):
        expect_balanced(self.cache, self.tokens)
        poison_what_is_free(self.cache)

    def teardown(self):
        if not hasattr(self, "cache"):
            return
        for sequence in self.tokens:
            self.cache.free(sequence)
        self.cache.evict()
        assert self.cache.usage == (0, 0, 0, PAGES, 0, CHECKPOINTS * self.forgets)


MODELS = {
    "sparse hybrid in float64": lambda: TinyHybrid("kda", "sparse"),
    "hybrid": lambda: TinyHybrid("mla", "kda", "gdn", dtype=torch.float32),
    "pages only": lambda: TinyHybrid("mla", "gqa", dtype=torch.float32),
    "windows": lambda: TinyHybrid(gqa_layer(window=4), "pooled"),
    "every kind of part": lambda: TinyHybrid(
        "sum", "pooled", "gdn", gqa_layer(window=2), dtype=torch.float32
    ),
}


@pytest.mark.parametrize("name", MODELS)
def test_any_life_of_the_cache_equals_recomputing(name):
    model, seen = MODELS[name](), Counter()
    options = settings(max_examples=30, stateful_step_count=40)
    run_state_machine_as_test(lambda: Machine(model, seen, forgets=name != "pages only"), settings=options)
    events = {"hit", "fork", "partial rollback", "eviction", "OutOfPagesError", "OutOfSlotsError"}
    assert set(+seen) == events
