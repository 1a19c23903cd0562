"""What the command and its worker processes pass to each other. Nothing here needs PyTorch."""

from collections.abc import Callable
from dataclasses import dataclass

Progress = Callable[[str], None]


class CommandError(Exception):
    """An error that the user can fix. It is shown as one line."""


class OutOfMemory(CommandError):
    pass


@dataclass(frozen=True)
class Job:
    model: str
    tokens: int = 1024  # Of a text, the most that are used.
    batch: int = 1
    steps: int = 16
    dtype: str | None = None
    device: str = "cpu"
    allocator: str = "fair"
    max_memory_gb: float | None = None
    tolerance: float | None = None
    text: str | None = None  # Without one, the prompt is random tokens.
    chat: bool = False
    new_tokens: int = 32

    @property
    def fed_tokens(self) -> int:
        """The number of decode steps whose logits are compared. With very few, one near tie would decide."""
        return max(self.steps, 8)


def first_line(error: Exception) -> str:
    return str(error).strip().partition("\n")[0]
