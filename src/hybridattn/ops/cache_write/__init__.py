"""Writing rows into a paged cache."""
