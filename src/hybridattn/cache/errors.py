"""What the cache raises when it has no room, or cannot take a saved sequence."""


class CacheFullError(RuntimeError):
    """The call found no room and changed nothing. Free a sequence and try again."""


class OutOfPagesError(CacheFullError):
    """A step needs more pages than are free or evictable."""


class OutOfSlotsError(CacheFullError):
    """The cache already holds `max_sequences` sequences."""


class SavedSequenceError(ValueError):
    """A saved sequence is damaged, or from another model or kind of cache. Nothing has changed."""
