"""Pools groups of consecutive tokens into rows, for compressed attention and its indexers."""
