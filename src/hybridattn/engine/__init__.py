"""Serves a transformers model to many requests at once, on a `HybridCache`."""

from hybridattn.engine.api import Engine
from hybridattn.engine.requests import Logprobs, PromptTooLongError, Request, RequestError, Stats, Update
from hybridattn.hf.served import UnsupportedModelError

__all__ = [
    "Engine",
    "Logprobs",
    "PromptTooLongError",
    "Request",
    "RequestError",
    "Stats",
    "UnsupportedModelError",
    "Update",
]
