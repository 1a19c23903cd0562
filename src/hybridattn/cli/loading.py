"""Builds a preset, or loads a checkpoint from a folder or the hub."""

from pathlib import Path
from typing import Any

import torch
import transformers

from hybridattn.cli.inputs import source_of
from hybridattn.cli.job import CommandError, first_line
from hybridattn.cli.presets import PRESETS, Preset
from hybridattn.hf import patch

# Weights repeat these random numbers. A prime count keeps the rows of a matrix different.
_RANDOM_NUMBERS = 1_000_003
_NARROWEST_MATRIX = 64  # Convolutions and gates are narrower, and get the model's own initial values.
_TINY_VISION_TOWER = {
    "depth": 1,
    "hidden_size": 16,
    "num_heads": 2,
    "intermediate_size": 16,
    "projection_intermediate_size": 16,
    "out_hidden_size": 16,
}


def choose_device(name: str) -> torch.device:
    available = ["cpu", *(f"cuda:{index}" for index in range(torch.cuda.device_count()))]
    full_name = "cuda:0" if name == "cuda" else name
    if full_name not in available:
        raise CommandError(f"device {name!r} is not available; this machine has {', '.join(available)}")
    return torch.device(full_name)


def choose_dtype(name: str | None, device: torch.device) -> torch.dtype:
    if name is not None:
        return getattr(torch, name)
    # Without these instructions PyTorch's bfloat16 matmul is many times slower, and would hide all else.
    fast = device.type == "cuda" or torch.cpu._is_avx512_bf16_supported()
    return torch.bfloat16 if fast else torch.float32


def load_model(name: str, dtype: torch.dtype, device: torch.device) -> Any:
    model = build_preset(PRESETS[name], dtype) if name in PRESETS else _load_checkpoint(name, dtype)
    return model.to(device).eval()


def load_tokenizer(name: str) -> Any:
    try:
        return transformers.AutoTokenizer.from_pretrained(source_of(name), trust_remote_code=False)
    except Exception as error:
        raise CommandError(
            f"cannot load the tokenizer of {name}, which a text needs: {first_line(error)}"
        ) from error


def build_preset(preset: Preset, dtype: torch.dtype) -> Any:
    fields = preset.config
    if preset.model_type == "glm5_next":  # It has no text-only class with a language-model head.
        fields = {"text_config": fields, "vision_config": _TINY_VISION_TOWER}
    model = _skeleton(transformers.AutoConfig.for_model(preset.model_type, **fields), dtype)
    model.to_empty(device="cpu")
    model.tie_weights()
    torch.manual_seed(0)
    numbers = (0.02 * torch.randn(_RANDOM_NUMBERS)).to(dtype)
    for weight in model.parameters():
        if weight.ndim > 1 and weight.shape[-1] >= _NARROWEST_MATRIX:
            # Drawing every weight would take longer than the measurement.
            shuffled = numbers.roll(int(torch.randint(_RANDOM_NUMBERS, ())))
            for part in weight.detach().view(-1).split(_RANDOM_NUMBERS):
                part.copy_(shuffled[: len(part)])
            weight._is_hf_initialized = True
    model.init_weights()
    return model


def _skeleton(config: Any, dtype: torch.dtype) -> Any:
    """The model with a language-model head, without memory for its weights."""
    mappings = (transformers.MODEL_FOR_CAUSAL_LM_MAPPING, transformers.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING)
    # A checkpoint's own class comes first: a text-only class may not fit a multimodal config.
    classes = [getattr(transformers, name, None) for name in config.architectures or ()]
    classes += [mapping[type(config)] for mapping in mappings if type(config) in mapping]
    for model_class in classes:
        if model_class is not None and model_class.can_generate():
            with torch.device("meta"):
                return model_class._from_config(config, dtype=dtype)
    raise CommandError(f"a {config.model_type} model is not supported: it is no causal language model")


def _load_checkpoint(name: str, dtype: torch.dtype) -> Any:
    source = source_of(name)
    try:
        config = transformers.AutoConfig.from_pretrained(source, trust_remote_code=False)
    except Exception as error:
        if Path(source).exists():
            raise CommandError(f"cannot read a model's config from {name}: {first_line(error)}") from error
        raise CommandError(
            f"{name} is no folder and no preset ({', '.join(PRESETS)}), and the hub did not supply it: "
            f"{first_line(error)}"
        ) from error
    skeleton = _skeleton(config, dtype)
    model_class = type(skeleton)
    try:
        patch(skeleton)  # This refuses a model before its weights are downloaded.
    except ValueError as error:
        raise CommandError(f"{name} is not supported: {error}") from error
    torch.manual_seed(0)  # Weights that the checkpoint lacks must be the same in both runs.
    try:
        return model_class.from_pretrained(source, dtype=dtype)
    except OSError as error:
        raise CommandError(f"cannot load the weights of {name}: {first_line(error)}") from error
