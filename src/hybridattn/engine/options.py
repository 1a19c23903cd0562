"""Checks a request, and lays its options over the model's `generation_config` as `generate` does."""

import copy
import math
from collections.abc import Iterator, Mapping
from numbers import Integral, Real
from typing import Any

from hybridattn.cache.sequences import read_tokens
from hybridattn.engine.requests import PromptTooLongError, RequestError
from hybridattn.hf.allowed import words

_COUNTS = dict.fromkeys(
    words(
        "min_length min_new_tokens top_k no_repeat_ngram_size encoder_no_repeat_ngram_size "
        "prompt_lookup_num_tokens"
    ),
    0,
) | dict.fromkeys(words("max_length max_new_tokens max_matching_ngram_size"), 1)
_NUMBERS = dict.fromkeys(words("top_p min_p top_h epsilon_cutoff eta_cutoff"), 1.0) | dict.fromkeys(
    words("temperature typical_p repetition_penalty encoder_repetition_penalty max_time"), math.inf
)
_SWITCHES = words("do_sample renormalize_logits remove_invalid_values output_logits")
_TOKEN_IDS = words(
    "eos_token_id forced_bos_token_id forced_eos_token_id suppress_tokens begin_suppress_tokens bad_words_ids"
)
_OTHERS = words("sequence_bias exponential_decay_length_penalty watermarking_config stop_strings")
_WITHOUT_EFFECT = words("pad_token_id bos_token_id use_cache")
_SUPPORTED = {*_COUNTS, *_NUMBERS, *_SWITCHES, *_TOKEN_IDS, *_OTHERS, *_WITHOUT_EFFECT}
# Other ways to decode, each with the value that turns it off.
_UNSUPPORTED = {
    "num_beams": 1,
    "num_beam_groups": 1,
    "num_return_sequences": 1,
    "guidance_scale": 1,
    "penalty_alpha": 0,
    "token_healing": False,
    "dola_layers": None,
    "constraints": None,
    "force_words_ids": None,
}


def read_prompt(prompt: Any, vocabulary: int, max_length: int) -> list[int]:
    if isinstance(prompt, str | bytes | Mapping):
        raise RequestError(f"a prompt is a list of token ids, not a {type(prompt).__name__}", "prompt")
    try:
        ids = read_tokens([prompt])[0]
    except (TypeError, OverflowError) as error:
        raise RequestError(f"a prompt is one flat list of token ids; {error}", "prompt") from None
    if not len(ids):
        raise RequestError("the prompt is empty", "prompt")
    if len(ids) >= max_length:
        raise PromptTooLongError(
            f"the prompt has {len(ids)} tokens, which leaves no room in the context of {max_length}", "prompt"
        )
    _check_ids("prompt", [int(ids.min()), int(ids.max())], vocabulary)
    return ids.tolist()


def read_options(model: Any, options: Mapping[str, Any], prompt_length: int, vocabulary: int) -> Any:
    """A `GenerationConfig` in which `max_length` and `min_length` count the prompt."""
    given = {name: value for name, value in options.items() if value is not None}
    configs = given.pop("generation_config", None), model.generation_config
    if unknown := sorted(given.keys() - _SUPPORTED - _UNSUPPORTED.keys()):
        raise RequestError(f"the engine has no option {unknown[0]}", unknown[0])
    stated: dict[str, Any] = {}
    for source in filter(None, reversed(configs)):
        stated |= {name: value for name, value in vars(source).items() if value is not None}
    if "max_length" in given:
        stated.pop("max_new_tokens", None)
    stated |= given
    config = copy.copy(model.generation_config)
    vars(config).update(config._get_default_generation_params() | stated)
    if isinstance(config.watermarking_config, dict):
        config.update(watermarking_config=config.watermarking_config)
    _check(vars(config), vocabulary)

    # transformers' processors refuse an integer where they expect a float.
    vars(config).update({name: float(stated[name]) for name in stated.keys() & _NUMBERS.keys()})
    if config.temperature == 0:
        config.do_sample = False
    if config.max_new_tokens is not None:
        config.max_length = prompt_length + config.max_new_tokens
    elif "max_length" not in stated:  # The default counts new tokens.
        config.max_length += prompt_length
    elif config.max_length <= prompt_length:
        raise RequestError(
            f"max_length is {config.max_length}, which the prompt already fills; pass max_new_tokens",
            "max_length",
        )
    if config.min_new_tokens is not None:
        config.min_length = prompt_length + config.min_new_tokens
    return config


def check_namespace(namespace: Any) -> None:
    try:
        hash(namespace)
    except TypeError as error:
        raise RequestError(f"namespace must be hashable: {error}", "namespace") from None


def check_count(name: str, value: Any, least: float, most: float = math.inf) -> None:
    if isinstance(value, bool) or not isinstance(value, Integral) or not least <= int(value) <= most:
        bounds = f" from {least} to {most}" if most < math.inf else f" of at least {least}"
        raise RequestError(f"{name} must be an integer{bounds * (least > -math.inf)}, not {value!r}", name)


def _check(settings: Mapping[str, Any], vocabulary: int) -> None:
    for name, value in settings.items():
        if value is None:
            continue
        if name in _COUNTS:
            check_count(name, value, _COUNTS[name])
        elif name in _NUMBERS:
            most = _NUMBERS[name]
            if not (isinstance(value, Real) and math.isfinite(value) and 0 <= float(value) <= most):
                bounds = f"from 0 to {most:g}" if most < math.inf else "of at least 0"
                raise RequestError(f"{name} must be a number {bounds}, not {value!r}", name)
        elif name in _SWITCHES and not isinstance(value, bool):
            raise RequestError(f"{name} must be True or False, not {value!r}", name)
        elif name in _TOKEN_IDS:
            # A config may name an end that its model cannot produce, and `generate` accepts that.
            _check_ids(name, list(flattened(value)), math.inf if name == "eos_token_id" else vocabulary)
        elif name == "sequence_bias" and isinstance(value, dict | list):
            runs = (
                value
                if isinstance(value, dict)
                else [x[0] for x in value if isinstance(x, list | tuple) and x]
            )
            _check_ids(name, list(flattened(list(runs))), vocabulary)
        elif name in _UNSUPPORTED and value != _UNSUPPORTED[name]:
            raise RequestError(f"the engine does not support {name}={value!r}", name)


def flattened(ids: Any) -> Iterator[Any]:
    ids = ids.tolist() if hasattr(ids, "tolist") else ids
    if isinstance(ids, list | tuple | set):
        for member in ids:
            yield from flattened(member)
    elif ids is not None:
        yield ids


def _check_ids(name: str, ids: list[Any], vocabulary: float) -> None:
    for token in ids:
        if not isinstance(token, int) or not 0 <= token < vocabulary:
            raise RequestError(f"{name} holds {token!r}, which is not a token id of this model", name)
