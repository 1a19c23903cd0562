"""A text through a model: its tokens, its perplexity and its continuation."""

from typing import Any

import torch
from torch import Tensor

from hybridattn.cli.job import CommandError, Job
from hybridattn.cli.loading import load_tokenizer

# A long text's logits would take more memory than the model, so it is scored in chunks.
_SCORED_AT_ONCE = 1024
# No more of a huge file is tokenized than this many characters for each wanted token.
_LONGEST_TOKEN = 256


class Text:
    """The job's text, cut to `--tokens` and to what the model's context has room for."""

    def __init__(self, job: Job, model: Any) -> None:
        assert job.text is not None
        self._tokenizer, self._new_tokens = load_tokenizer(job.model), job.new_tokens
        context = getattr(model.config.get_text_config(), "max_position_embeddings", None)
        added = max(job.fed_tokens, job.new_tokens)
        room = job.tokens if context is None else context - added
        if room < 1:
            raise CommandError(
                f"the model's context of {context:,} tokens has no room for a text and {added:,} new tokens; "
                "lower --steps and --new-tokens"
            )
        wanted = min(job.tokens, room)
        start = job.text[: wanted * _LONGEST_TOKEN]
        ids = self._as_chat(start) if job.chat else self._tokenizer(start).input_ids
        if not ids or max(ids) >= model.get_input_embeddings().num_embeddings:
            raise CommandError(f"{job.model} has no tokenizer that fits its weights, and a text needs one")
        self.cut: str | None = None  # why the rest of the text was left out
        if len(ids) > wanted or start != job.text:
            self.cut = "--tokens sets how many"
            if room <= job.tokens and context is not None:
                self.cut = f"with {added:,} new tokens, that fills the model's context of {context:,}"
            if job.chat:  # Its end opens the model's answer.
                raise CommandError(
                    f"the chat is longer than {wanted:,} tokens ({self.cut}); shorten the text"
                )
        self.ids = torch.tensor(ids[:wanted], device=model.device)

    def _as_chat(self, message: str) -> list[int]:
        if not self._tokenizer.chat_template:
            raise CommandError("--chat needs a chat template, and this model's tokenizer has none")
        turns = [{"role": "user", "content": message}]
        return self._tokenizer.apply_chat_template(turns, add_generation_prompt=True)["input_ids"]

    def perplexity(self, model: Any) -> float | None:
        """Over every token but the first. A text of one token has none."""
        if len(self.ids) < 2:
            return None
        losses, cache = [], None
        for given, following in zip(
            self.ids[:-1].split(_SCORED_AT_ONCE), self.ids[1:].split(_SCORED_AT_ONCE)
        ):
            output = model(given[None], cache=cache, use_cache=True)
            logits, cache = output.logits[0].float(), output.cache
            losses.append(torch.nn.functional.cross_entropy(logits, following, reduction="none"))
        return float(torch.cat(losses).double().mean().exp())

    def continuation(self, model: Any) -> str:
        """Greedy, whatever the checkpoint's own settings, so that two right models write the same."""
        prompt: Tensor = self.ids[None]
        ids = model.generate(
            prompt,
            attention_mask=torch.ones_like(prompt),
            max_new_tokens=self._new_tokens,
            do_sample=False,
            num_beams=1,
        )
        return self._tokenizer.decode(ids[0, len(self.ids) :], skip_special_tokens=True)
