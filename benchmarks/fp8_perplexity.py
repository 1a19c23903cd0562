"""What the FP8 cache costs a trained MLA model in perplexity.

    python examples/smollm_as_mla.py smollm-mla
    python benchmarks/fp8_perplexity.py smollm-mla [TEXT_FILE ...]

The stock model runs in float32, and attends to its rows as `write_cache` stored them, so the format is the
only source of error. The default texts are this project's licence, and the Python language reference that
comes with Python.
"""

import argparse
from pathlib import Path
from pydoc_data.topics import topics

import torch
from report import table
from transformers import AutoModelForCausalLM, AutoTokenizer, DynamicCache

import hybridattn
from hybridattn.ops.rows.fp8 import decode_rows

LICENCE = Path(__file__).parents[1] / "LICENSE"


def as_float32(latent, rope):
    return torch.cat([latent, rope], 1)


def as_bfloat16(latent, rope):
    return as_float32(latent, rope).bfloat16().float()


def as_fp8(latent, rope):
    tokens, latent_dim = latent.shape
    page = torch.empty(1, tokens, hybridattn.fp8_row_bytes(latent_dim, rope.shape[1]), dtype=torch.uint8)
    hybridattn.write_cache(page, (latent, rope), torch.arange(tokens))
    return decode_rows(page[0], latent_dim)


FORMATS = {"float32": as_float32, "bfloat16": as_bfloat16, "FP8": as_fp8}


class RoundingCache(DynamicCache):
    """Gives one sequence's rows back as `stored` leaves them."""

    def __init__(self, stored):
        super().__init__()
        self.stored = stored

    def update(self, latent, rope, *args, **kwargs):
        rows = self.stored(latent[0, 0], rope[0, 0])[None, None]
        return super().update(*rows.split([latent.shape[3], rope.shape[3]], 3), *args, **kwargs)


@torch.no_grad()
def score(model, windows):
    """For each format, each token's loss and the model's first choice for it."""
    scores = {}
    for name, stored in FORMATS.items():
        losses, choices = [], []
        for ids in windows:
            logits = model(ids[None], cache=RoundingCache(stored), use_cache=True).logits[0, :-1]
            losses.append(torch.nn.functional.cross_entropy(logits, ids[1:], reduction="none"))
            choices.append(logits.argmax(1))
        scores[name] = torch.cat(losses).double(), torch.cat(choices)
    return scores


def table_rows(title, scores):
    exact_losses, exact_choices = scores["float32"]
    for name, (losses, choices) in scores.items():
        extra = losses - exact_losses
        change = f"{extra.mean().expm1():+.2%} ± {extra.std() / len(extra) ** 0.5:.2%}"
        same = f"{(choices == exact_choices).double().mean():.1%}"
        versus = ["", ""] if name == "float32" else [change, same]
        yield [f"{title}, {len(losses):,} tokens", name, f"{losses.mean().exp():.3f}", *versus]


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("model", help="the folder or hub id of an MLA model")
    parser.add_argument("files", nargs="*", type=Path, metavar="TEXT_FILE")
    parser.add_argument("--window", type=int, default=1024, help="tokens that are scored as one sequence")
    parser.add_argument("--windows", type=int, default=6, help="the most windows of each text")
    options = parser.parse_args()
    texts = {path.name: path.read_text(encoding="utf-8-sig") for path in options.files} or {
        "Apache licence": LICENCE.read_text(),
        "Python reference": "\n".join(topics.values()),
    }
    model = AutoModelForCausalLM.from_pretrained(options.model, dtype=torch.float32)
    tokenizer, rows = AutoTokenizer.from_pretrained(options.model), []
    for title, text in texts.items():
        ids = tokenizer(text, truncation=True, max_length=options.window * options.windows).input_ids
        rows += table_rows(title, score(model, torch.tensor(ids).split(options.window)))
    print(table("Text | Rows | Perplexity | Change | Same first choice", rows))


if __name__ == "__main__":
    main()
