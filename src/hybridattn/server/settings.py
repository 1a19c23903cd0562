"""What a server's operator chooses."""

from dataclasses import dataclass, field


@dataclass(frozen=True)
class Settings:
    model_name: str
    api_key: str | None = field(default=None, repr=False)
    max_queue: int = 256  # answers that may wait, beyond those that the engine runs at once
    max_body_bytes: int = 4 * 2**20
    grace_seconds: float = 5.0  # for answers under way when the server is told to stop
    log_requests: bool = False
