"""OpenAI's HTTP API in front of an `Engine`. It needs the `serve` extra. See docs/serving.md."""

from hybridattn.server.lifetime import Server, bind
from hybridattn.server.settings import Settings

__all__ = ["Server", "Settings", "bind"]
