"""Conversations reuse their history, with default options and with few checkpoints."""

import random

import pytest

from hybridattn.cache import DeltaSpec, HybridCache, LatentSpec

PAGE = 64
SPECS = DeltaSpec(heads=1, key_dim=2, value_dim=2), LatentSpec(latent_dim=2)


class Server:
    """Only the cache's choices matter here, so steps run in buffers and no layer does."""

    def __init__(self, **options):
        self.cache = HybridCache(SPECS, **{"pages": 2048, "max_sequences": 4, **options})
        self._random = random.Random(0)

    def text(self, length):
        return self._random.choices(range(50_000), k=length)

    def feed(self, sequence, tokens, chunk):
        buffers = self.cache.buffers(tokens=chunk, sequences=1, max_length=2**14)
        for start in range(0, len(tokens), chunk):
            with self.cache.step({sequence: tokens[start : start + chunk]}, buffers=buffers):
                pass

    def start(self, prompt, answer=()):
        sequence = self.cache.add(prompt)
        reused = self.cache.length(sequence)
        self.feed(sequence, prompt[reused:], 512)
        self.feed(sequence, answer, 32)
        return sequence, reused

    def ask(self, prompt, answer=()):
        sequence, reused = self.start(prompt, answer)
        self.cache.free(sequence)
        return reused


class Chat:
    """Its template opens each answer with tokens that the history drops, unless there are none."""

    def __init__(self, server, opener, system=()):
        self.server, self.opener, self.history, self.cached = server, list(range(opener)), list(system), 0

    def turn(self, question=300, answer=150):
        """Returns how many whole pages of the history were computed again."""
        prompt, reply = self.history + self.server.text(question), self.server.text(answer)
        missed = self.cached // PAGE - self.server.ask(prompt + self.opener, reply) // PAGE
        self.history = prompt + reply
        self.cached = len(prompt if self.opener else self.history)
        return missed


def test_a_page_that_ends_inside_the_opener_is_not_the_only_checkpoint():
    server = Server()
    prompt = server.text(957)
    server.ask(prompt + server.text(4), server.text(100))
    assert server.ask(prompt + server.text(200)) == 896


@pytest.mark.parametrize("opener", [0, 1, 4, 63, 64, 65, 150, 250])
def test_any_opener_costs_no_page(opener):
    chat = Chat(Server(), opener)
    assert [chat.turn(question) for question in (957, 3, 64, 300, 1, 129, 700)] == [0] * 7


@pytest.mark.parametrize("opener", [300, 700, 1500])
def test_a_very_long_opener_costs_less_than_its_own_length(opener):
    chat = Chat(Server(), opener)
    assert max(chat.turn(question) for question in (2000, 300, 64, 900)) * PAGE < opener


@pytest.mark.parametrize("options", [{}, {"checkpoints": 8}], ids=["default", "few"])
@pytest.mark.parametrize("question", [40, 1000])
def test_the_last_turn_can_be_regenerated_and_edited(options, question):
    server = Server(**options)
    chat = Chat(server, 4)
    for _ in range(5):
        chat.turn()
    prompt = chat.history + server.text(question) + chat.opener
    server.ask(prompt, server.text(400))
    assert server.ask(prompt, server.text(400)) == (len(prompt) - 1) // PAGE * PAGE
    for _ in range(2):
        assert chat.cached - PAGE < server.ask(chat.history + server.text(question) + chat.opener)


@pytest.mark.parametrize("options", [{}, {"checkpoints": 8}, {"checkpoints": 6}])
def test_a_running_request_outlasts_the_superseded_turns_of_another_chat(options):
    server = Server(**options)
    prompt = server.text(1000)
    running, _ = server.start(prompt, server.text(100))
    chat = Chat(server, 4)
    assert max(chat.turn() for _ in range(25)) <= 1
    server.cache.free(running)
    assert server.ask(prompt + server.text(50)) == 960


@pytest.mark.parametrize(("conversations", "opener"), [(6, 0), (6, 4), (6, 150), (12, 0), (12, 4)])
def test_more_conversations_than_sequences_keep_their_history(conversations, opener):
    server = Server()
    chats = [Chat(server, opener) for _ in range(conversations)]
    assert max(chat.turn() for _ in range(8) for chat in chats) == 0


@pytest.mark.parametrize(("system", "opener"), [(0, 4), (500, 4), (0, 150)])
def test_with_few_checkpoints_each_conversation_keeps_one(system, opener):
    server = Server(checkpoints=8)
    system_prompt = server.text(system)
    Chat(server, opener).turn()  # The first prompt of all cannot tell where its opener starts.
    chats = [Chat(server, opener, system_prompt) for _ in range(6)]
    assert max(chat.turn() for _ in range(6) for chat in chats) <= 1


def test_ended_conversations_leave_room_for_new_ones_and_their_system_prompt():
    server = Server(checkpoints=16)
    for _ in range(40):
        Chat(server, 4).turn()
    chat = Chat(server, 0)
    assert [chat.turn() for _ in range(4)] == [0] * 4
    system = server.text(640)
    assert [server.ask(system + server.text(700)) for _ in range(30)][3:] == [640] * 27


def test_checkpoints_for_waiting_conversations_take_at_most_a_gibibyte():
    specs = [DeltaSpec(heads=32, key_dim=128, value_dim=128)] * 20
    cache = HybridCache(specs, pages=100_000, max_sequences=4, device="meta")
    size = cache.footprint.per_checkpoint
    assert 2**30 - size < cache.usage.free_checkpoints * size <= 2**30
