"""What the cache raises when it has no room."""


class CacheFullError(RuntimeError):
    """The call found no room and changed nothing. Free a sequence and try again."""


class OutOfPagesError(CacheFullError):
    """A step needs more pages than are free or evictable."""


class OutOfSlotsError(CacheFullError):
    """The cache already holds `max_sequences` sequences."""
