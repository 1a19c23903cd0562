"""Trains a small hybrid, three KDA layers to one of MLA, on associative recall. Then serves it from a cache.

A sample lists random key-value pairs, and then asks for the keys in another order. Each answer follows
its question, so the model learns by predicting the next token.
"""

import sys
import time

import torch
from torch import nn

from hybridattn.cache import HybridCache
from hybridattn.nn import KimiDeltaAttention, MultiHeadLatentAttention

KEYS, VALUES, PAIRS = 64, 64, 16
WIDTH, BATCH, MAX_STEPS = 64, 16, 2000
REQUIRED, GOOD_ENOUGH = 0.95, 0.99
QUESTIONS = slice(2 * PAIRS, None, 2)


def make_samples(count):
    """Returns tokens [count, 4 * PAIRS], and the right value [count, PAIRS] for each question."""
    keys = VALUES + torch.rand(count, KEYS).argsort()[:, :PAIRS]
    pairs = torch.stack([keys, torch.randint(VALUES, (count, PAIRS))], -1)
    asked = pairs.take_along_dim(torch.rand(count, PAIRS, 1).argsort(1), 1)
    return torch.cat([pairs, asked], 1).flatten(1), asked[..., 1]


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.embedding = nn.Embedding(VALUES + KEYS, WIDTH)
        self.layers = nn.ModuleList(KimiDeltaAttention(WIDTH, heads=2, head_dim=32) for _ in range(3))
        mla = MultiHeadLatentAttention(WIDTH, heads=2, latent_dim=32, nope_dim=16, rope_dim=16, value_dim=32)
        self.layers.append(mla)
        self.norms = nn.ModuleList(nn.RMSNorm(WIDTH) for _ in self.layers)
        self.head = nn.Sequential(nn.RMSNorm(WIDTH), nn.Linear(WIDTH, VALUES))

    def forward(self, tokens, batch=None):
        x = self.embedding(tokens)
        for index, (norm, layer) in enumerate(zip(self.norms, self.layers)):
            x = x + layer(norm(x), cache=batch and batch.layer(index))
        return self.head(x)


def accuracy(logits, answers):
    return float((logits.argmax(-1) == answers).float().mean())


def train(model):
    optimizer = torch.optim.AdamW(model.parameters(), lr=3e-3, betas=(0.9, 0.98), fused=True)
    validation, validation_answers = make_samples(64)
    start = time.perf_counter()
    for step in range(1, MAX_STEPS + 1):
        tokens, answers = make_samples(BATCH)
        loss = nn.functional.cross_entropy(model(tokens)[:, QUESTIONS].flatten(0, 1), answers.flatten())
        loss.backward()
        nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()
        if step % 50 == 0:
            with torch.no_grad():
                score = accuracy(model(validation)[:, QUESTIONS], validation_answers)
            seconds = time.perf_counter() - start
            print(
                f"step {step:4}  loss {loss.item():.3f}  validation {score:6.1%}  {seconds:.0f} s", flush=True
            )
            if score >= GOOD_ENOUGH:
                return


def decode(model, tokens):
    """Prefills each sample's pairs, then feeds the rest a token at a time. Returns the questions' logits."""
    specs = [layer.cache_spec for layer in model.layers]
    cache = HybridCache(specs, pages=tokens.numel() // 16, page_size=16, max_sequences=len(tokens))
    sequences, logits = [cache.add() for _ in tokens], []
    for new in tokens.tensor_split(list(range(2 * PAIRS, 4 * PAIRS)), 1):
        with cache.step(dict(zip(sequences, new))) as batch:
            logits.append(model(batch.tokens, batch).view(*new.shape, -1))
    return torch.cat(logits, 1)[:, QUESTIONS]


def main():
    torch.manual_seed(0)
    held_out, answers = make_samples(256)
    model = Model()
    train(model)
    with torch.no_grad():
        whole, cached = model(held_out)[:, QUESTIONS], decode(model, held_out)
    scores = accuracy(whole, answers), accuracy(cached, answers)
    error = float((cached - whole).norm() / whole.norm())
    print(f"held-out accuracy on {answers.numel()} questions: {scores[0]:.2%}")
    print(f"decoding through the cache: {scores[1]:.2%}, with logits within {error:.1e}")
    if min(scores) < REQUIRED:
        sys.exit(f"the accuracy is below {REQUIRED:.0%}")
    if not error <= 1e-5:
        sys.exit("decoding through the cache gives other logits")


if __name__ == "__main__":
    main()
