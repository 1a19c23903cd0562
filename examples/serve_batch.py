"""Continuous batching over one hybrid cache: a shared prefix, chunked prefill and speculative rollback.

Every request's logits are compared with running it alone, without a cache.
"""

import sys
from collections import Counter, deque
from dataclasses import dataclass, field

import torch

from hybridattn.cache import HybridCache
from hybridattn.nn import KimiDeltaAttention, MultiHeadLatentAttention

VOCABULARY, WIDTH = 64, 64
MAX_SEQUENCES, CHUNK, DRAFTS, ANSWER = 3, 24, 3, 16
TOLERANCE = 1e-5  # relative RMS error in float32


class Model(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.embedding = torch.nn.Embedding(VOCABULARY, WIDTH)
        self.layers = torch.nn.ModuleList(KimiDeltaAttention(WIDTH, heads=2, head_dim=32) for _ in range(3))
        mla = MultiHeadLatentAttention(WIDTH, heads=4, latent_dim=32, nope_dim=16, rope_dim=8, value_dim=16)
        self.layers.append(mla)
        self.head = torch.nn.Linear(WIDTH, VOCABULARY)

    def forward(self, tokens, batch=None):
        x = self.embedding(tokens)
        for index, layer in enumerate(self.layers):
            x = x + layer(x, cache=batch and batch.layer(index))
        return self.head(x)


@dataclass
class Request:
    prompt: list[int]
    answer: list[int] = field(default_factory=list)
    logits: list[torch.Tensor] = field(default_factory=list)  # one for each token of the answer


def draft(model, token):
    """Guesses what follows `token` with the model's layers left out."""
    guesses = [token]
    for _ in range(DRAFTS):
        guesses.append(int(model.head(model.embedding.weight[guesses[-1]]).argmax()))
    return guesses[1:]


def verify(request, logits, guesses):
    """Takes the model's next tokens for as long as they were guessed. Returns how many guesses failed."""
    for accepted, row in enumerate(logits[-1 - len(guesses) :]):
        request.answer.append(int(row.argmax()))
        request.logits.append(row)
        if guesses[accepted : accepted + 1] != request.answer[-1:]:
            break
    return len(guesses) - accepted


def serve(model, cache, requests):
    waiting, running, tally = deque(requests), {}, Counter()
    while waiting or running:
        if waiting and len(running) < MAX_SEQUENCES:  # One request arrives each step.
            sequence = cache.add(waiting[0].prompt)
            running[sequence] = waiting.popleft()
            tally["prompt tokens reused"] += cache.length(sequence)

        tokens, guesses = {}, {}
        for sequence, request in running.items():
            if request.answer:
                guesses[sequence] = draft(model, request.answer[-1])
                tokens[sequence] = request.answer[-1:] + guesses[sequence]
            else:
                tokens[sequence] = request.prompt[cache.length(sequence) :][:CHUNK]
        tally["steps that mix prefill and decode"] += 0 < len(guesses) < len(tokens)

        with cache.step(tokens, drafts=dict.fromkeys(guesses, DRAFTS)) as batch:
            outputs = model(batch.tokens, batch)[0].split([len(new) for new in tokens.values()])

        rejected = {
            sequence: verify(request, logits, guesses.get(sequence, []))
            for (sequence, request), logits in zip(running.items(), outputs)
            if cache.length(sequence) >= len(request.prompt)
        }
        cache.rollback(rejected)
        tally["drafts rolled back"] += sum(rejected.values())
        tally["drafts kept"] += DRAFTS * len(guesses) - sum(rejected.values())

        for sequence in [key for key, request in running.items() if len(request.answer) >= ANSWER]:
            cache.free(sequence)
            del running[sequence]
    return tally


@torch.inference_mode()
def main():
    torch.manual_seed(0)
    model = Model()
    specs = [layer.cache_spec for layer in model.layers]
    cache = HybridCache(specs, pages=32, page_size=16, max_sequences=MAX_SEQUENCES, max_drafts=DRAFTS)
    print("cache:", cache.footprint)

    system_prompt = torch.randint(VOCABULARY, (64,)).tolist()
    questions = [torch.randint(VOCABULARY, (length,)).tolist() for length in (5, 40, 1, 17, 60, 9)]
    requests = [Request(system_prompt + question) for question in questions]
    tally = serve(model, cache, requests)
    for event, count in tally.items():
        print(f"{event}: {count}")

    errors = []
    for number, request in enumerate(requests):
        alone = model(torch.tensor([request.prompt + request.answer]))[0, len(request.prompt) - 1 : -1]
        errors.append(float((torch.stack(request.logits) - alone).norm() / alone.norm()))
        print(f"request {number}: {len(request.answer)} tokens, error {errors[-1]:.1e} against running alone")
    if not all(error <= TOLERANCE for error in errors):
        sys.exit(f"a request differs from running alone by more than {TOLERANCE}")
    if not all(tally.values()):
        sys.exit("the run did not exercise all that it counts")


if __name__ == "__main__":
    main()
