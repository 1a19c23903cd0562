"""The indexer that selects keys for sparse attention."""
