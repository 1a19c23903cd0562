"""One sequence outside any cache, and its file.

The file is a safetensors file. Its metadata holds `format`, `version`, the `model` that the writer named, and
a SHA-256 `digest` of that name and of every tensor's name, dtype, shape and bytes. Nothing in it depends on
the page size.
"""

import hashlib
import os
import tempfile
from collections.abc import Iterable
from pathlib import Path
from typing import NamedTuple

import torch
from safetensors import SafetensorError, safe_open
from safetensors.torch import save_file
from torch import Tensor

from hybridattn.cache.errors import SavedSequenceError

_FORMAT, _VERSION = "hybridattn.sequence", "1"


class SavedSequence(NamedTuple):
    """What `HybridCache.export` gives and `HybridCache.restore` takes.

    Attributes:
        tensors: on the CPU, by "LAYER.PART". A state is whole. Rows are in order, from the window's first.
    """

    tokens: list[int]
    tensors: dict[str, Tensor]

    def save(self, path: str | os.PathLike[str], *, model: str) -> None:
        """Writes the file whole or not at all. `model` should name the weights, since `load` compares it."""
        path, tensors = Path(path), self.tensors | {"tokens": torch.tensor(self.tokens, dtype=torch.int32)}
        digest = digest_of(model, sorted(tensors.items()))
        with tempfile.TemporaryDirectory(dir=path.parent) as folder:
            unfinished = Path(folder, path.name)
            save_file(
                tensors,
                unfinished,
                {"format": _FORMAT, "version": _VERSION, "model": model, "digest": digest},
            )
            unfinished.replace(path)

    @staticmethod
    def load(path: str | os.PathLike[str], *, model: str) -> "SavedSequence":
        """Raises `SavedSequenceError` for a file of another model or version, and for a damaged one."""
        try:
            with safe_open(path, "pt") as file:
                stated = file.metadata() or {}
                if stated.get("format") != _FORMAT:
                    raise SavedSequenceError(f"{path} does not hold an exported sequence")
                if (version := stated.get("version")) != _VERSION:
                    raise SavedSequenceError(
                        f"{path} is of version {version}, but only {_VERSION} can be read"
                    )
                # The file is mapped, so without a copy it could still change after the check.
                tensors = {name: file.get_tensor(name).clone() for name in file.offset_keys()}
        except SafetensorError as error:
            raise SavedSequenceError(f"{path} is damaged: {error}") from None
        if digest_of(stated.get("model", ""), sorted(tensors.items())) != stated.get("digest"):
            raise SavedSequenceError(f"{path} is damaged: its contents do not match their digest")
        if stated["model"] != model:
            raise SavedSequenceError(f"{path} is from another model: {stated['model']}, not {model}")
        return SavedSequence(tensors.pop("tokens").tolist(), tensors)


def digest_of(text: str, tensors: Iterable[tuple[str, Tensor]]) -> str:
    digest = hashlib.sha256(text.encode())
    for name, tensor in tensors:
        digest.update(f"\n{name} {tensor.dtype} {list(tensor.shape)}\n".encode())
        digest.update(tensor.detach().cpu().contiguous().view(-1).view(torch.uint8).numpy().data)
    return digest.hexdigest()
