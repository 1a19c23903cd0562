"""The kinds of patch that mix tokens: delta-rule, latent and grouped-query layers, and indexers."""
