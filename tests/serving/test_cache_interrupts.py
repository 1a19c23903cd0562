"""Every call of the cache, interrupted at each of its lines in turn."""

import sys
from collections import Counter
from contextlib import ExitStack, suppress
from itertools import count
from pathlib import Path

import pytest
import torch
from serving.books import expect_balanced, poison_what_is_free
from serving.tiny_hybrid import TinyHybrid

import hybridattn.cache
from hybridattn.cache import DeltaStore, DraftLog, HybridCache, LayerSpec, PagedRows, Slot

PACKAGE = str(Path(hybridattn.cache.__file__).parent)
TEXT = [(7 * i + i // 5) % 32 + 1 for i in range(40)]
PAGES, CHECKPOINTS, WINDOW = 13, 3, 3


def digest(state, tokens):
    for token in tokens:
        state = (31 * state + token) % 65521
    return state


def replay(store, drafts, slots, fresh, cu_seqlens):
    states, log = store.tensors["state"].numpy(), store.tensors["log"].numpy().ravel()[drafts.numpy()]
    for n, slot in enumerate(slots.tolist()):
        states[slot] = digest(0 if fresh[n] else states[slot], log[cu_seqlens[n] : cu_seqlens[n + 1]])


SPEC = LayerSpec(
    state=Slot(()), log=DraftLog(1), all=PagedRows(()), recent=PagedRows((), window=WINDOW), replay=replay
)


class World:
    """A full cache with shared tails, open drafts and idle pages. Its layers keep the tokens themselves."""

    def __init__(self):
        options = {"page_size": 2, "max_sequences": 4, "max_drafts": 2, "step_tokens": 2, "device": "cpu"}
        self.cache = cache = HybridCache([SPEC] * 2, pages=PAGES, checkpoints=CHECKPOINTS, **options)
        self.tokens = {}
        ended = self.start(TEXT[20:32])
        cache.free(ended)
        del self.tokens[ended]
        self.a = self.start(TEXT[:7], drafts=2)
        self.b = cache.fork(self.a)
        self.tokens[self.b] = TEXT[:7]

    def start(self, prompt, drafts=0):
        sequence = self.cache.add(prompt)
        reused = self.cache.length(sequence)
        self.tokens[sequence] = prompt[:reused]
        self.feed({sequence: prompt[reused:]}, {sequence: drafts})
        self.tokens[sequence] = prompt
        return sequence

    def feed(self, new, drafts=None):
        with self.cache.step(new, drafts=drafts) as batch:
            self.run_layers(batch, new)

    def run_layers(self, batch, new):
        """Writes the new tokens, and checks all that the cache holds of their sequences."""
        fields = {
            name: getattr(batch, name) for name in ("tokens", "save_slots", "draft_slots", "state_slots")
        }
        tokens, saves, drafts, slots = (x if x is None else x.numpy().ravel() for x in fields.values())
        for index in range(2):
            tensors = batch.layer(index).store.tensors
            torch.autograd.graph.increment_version(tensors["state"])
            states, log = tensors["state"].numpy(), tensors["log"].numpy().ravel()
            for name, window in ("all", None), ("recent", WINDOW):
                rows, layout = tensors[name].numpy(), batch.layout(window=window)
                rows.put(layout.row_slots.numpy(), tokens)
                for sequence, pages in zip(new, layout.page_table.numpy()):
                    whole = self.tokens[sequence] + new[sequence]
                    first = max(len(self.tokens[sequence]) - window + 1, 0) if window else 0
                    assert rows[pages].ravel()[first : len(whole)].tolist() == whole[first:]
            places = count()
            for (sequence, run), slot, fresh in zip(new.items(), slots, batch.fresh.tolist()):
                state = 0 if fresh else states[slot]
                assert state == digest(0, self.tokens[sequence])
                for token, t in zip(run, places):
                    states[slot] = state = digest(state, [token])
                    if saves is not None and saves[t] >= 0:
                        states[saves[t]] = state
                    if drafts is not None and drafts[t] >= 0:
                        log[drafts[t]] = token

    def expect_either(self, before, after, may_lose):
        """The call had its whole effect or none, and all that remains still works. Returns which."""
        cache, lengths = self.cache, {}
        for sequence in cache.sequences:
            try:
                lengths[sequence] = cache.length(sequence)
            except RuntimeError:
                cache.free(sequence)
        outcomes = {"none": before, "whole": after, **({"lost": {}} if may_lose else {})}
        outcome = next(
            name for name, state in outcomes.items() if lengths == {k: len(v) for k, v in state.items()}
        )
        self.tokens = dict(outcomes[outcome])
        expect_balanced(cache, self.tokens)
        poison_what_is_free(cache)
        if outcome == "none":  # The drafts from before the call can still be taken back.
            cache.rollback({self.a: 1, self.b: 2})
            self.tokens = {self.a: TEXT[:6], self.b: TEXT[:5]}
        for sequence in list(self.tokens):
            self.feed({sequence: [1]})
            cache.free(sequence)
        for prompt in *after.values(), TEXT[20:32]:
            cache.free(self.start([*prompt, 1]))
        cache.evict()
        assert cache.usage == (0, 0, 0, PAGES, 0, CHECKPOINTS)
        return outcome


def interrupt(call, visit):
    """Raises before the `visit`th line that `call` runs in the cache. Returns the lines that it reached."""
    lines = []

    def trace(frame, event, _):
        code = frame.f_code
        if not (code.co_filename.startswith(PACKAGE) or code.co_name == "feed"):
            return None
        if event in ("call", "line"):
            lines.append((code.co_filename, frame.f_lineno))
            if len(lines) - 1 == visit:
                raise KeyboardInterrupt
        return trace

    outer = sys.gettrace()
    sys.settrace(trace)
    try:
        call()
    finally:
        sys.settrace(outer)
    return lines


def visits_of(call):
    """The first and the last time that `call` reaches each line."""
    lines = list(enumerate(interrupt(call, -1)))
    return sorted(
        {visit for order in (lines, lines[::-1]) for visit in {line: n for n, line in order}.values()}
    )


def step(tokens_a, tokens_b, drafts):
    def plan(world):
        new = {world.a: tokens_a, world.b: tokens_b}
        after = {sequence: world.tokens[sequence] + run for sequence, run in new.items()}
        return lambda: world.feed(new, dict(zip(new, drafts))), after

    return plan


def failing_step(world):
    def call():
        with (
            suppress(InterruptedError),
            world.cache.step({world.a: [1, 2], world.b: TEXT[:6]}, drafts={world.a: 2}),
        ):
            raise InterruptedError

    return call, world.tokens


CALLS = {
    "add": lambda w: (lambda: w.cache.add(TEXT[:12]), {**w.tokens, 3: TEXT[:6]}),
    "fork": lambda w: (lambda: w.cache.fork(w.a), {**w.tokens, 3: TEXT[:7]}),
    "free": lambda w: (lambda: w.cache.free(w.a), {w.b: TEXT[:7]}),
    "evict": lambda w: (lambda: w.cache.evict(4), w.tokens),
    "rollback": lambda w: (lambda: w.cache.rollback({w.a: 1, w.b: 2}), {w.a: TEXT[:6], w.b: TEXT[:5]}),
    "step with twin pages": step([1, 2], [1, 2, 3], drafts=(2, 2)),
    "step that borrows": step(TEXT[:11], [1], drafts=(0, 0)),
    "step that fails": failing_step,
}


@pytest.mark.parametrize("name", CALLS)
def test_an_interrupted_call_has_its_whole_effect_or_none(name):
    outcomes = Counter()
    for visit in visits_of(CALLS[name](World())[0]):
        world = World()
        idle = world.cache.usage.evictable_pages
        call, after = CALLS[name](world)
        with pytest.raises(KeyboardInterrupt) as caught:  # Its traceback keeps every frame alive.
            interrupt(call, visit)
        if name == "evict":
            assert world.cache.usage.evictable_pages in (idle, idle - 4)
        layers_ran = name in ("step with twin pages", "step that borrows")
        outcomes[world.expect_either(world.tokens, after, may_lose=layers_ran)] += 1
        del caught
    assert outcomes["none"]
    # A sequence whose id was never returned is always taken back.
    assert bool(outcomes["whole"]) == (name not in ("add", "fork", "evict", "step that fails"))


@pytest.mark.parametrize("name", ["rollback", "step with twin pages"])
def test_the_recovery_can_be_interrupted_too(name):
    last_task = "replay_drafts" if name == "rollback" else "publish"

    def interrupted():
        world = World()
        call, after = CALLS[name](world)

        def stop(frame, event, _):
            if event == "call" and frame.f_code.co_name == last_task:
                raise KeyboardInterrupt

        sys.setprofile(stop)
        with pytest.raises(KeyboardInterrupt):
            call()
        return world, after, lambda: world.cache.usage

    for visit in visits_of(interrupted()[2]):
        world, after, recover = interrupted()
        with pytest.raises(KeyboardInterrupt):
            interrupt(recover, visit)
        assert world.expect_either(world.tokens, after, may_lose=False) == "whole"


@pytest.mark.parametrize("certain", [0, 1])
def test_a_step_that_fails_early_leaves_the_last_drafts_open(certain):
    model = TinyHybrid("kda", "mla")
    cache = model.cache(max_drafts=2)
    sequence = cache.add()
    model.feed(cache, {sequence: TEXT[:7]}, drafts={sequence: 2})
    with pytest.raises(MemoryError), cache.step({sequence: [1] * (certain + 2)}, drafts={sequence: 2}):
        raise MemoryError
    cache.rollback({sequence: 1})
    model.expect_fresh(model.feed(cache, {sequence: [9]})[sequence], [*TEXT[:6], 9])


def test_a_replay_that_keeps_failing_costs_only_its_own_sequence(monkeypatch):
    model = TinyHybrid("kda")
    cache = model.cache(max_drafts=2)
    failing, other = cache.add(), cache.add()
    model.feed(cache, {failing: TEXT[:5], other: TEXT[:3]}, drafts={failing: 2})
    monkeypatch.setattr(DeltaStore, "replay_drafts", lambda *_: 1 / 0)
    with pytest.raises(ZeroDivisionError):
        cache.rollback({failing: 1})
    with pytest.raises(RuntimeError, match="lost its state"):
        cache.length(failing)
    model.expect_fresh(model.feed(cache, {other: [9]})[other], [*TEXT[:3], 9])


def test_a_step_stays_open_in_an_exit_stack():
    world = World()
    with ExitStack() as stack:
        batch = stack.enter_context(world.cache.step({world.a: [1]}))
        with pytest.raises(RuntimeError, match="inside a step"):
            world.cache.free(world.b)
        world.run_layers(batch, {world.a: [1]})
    assert world.cache.length(world.a) == 8
