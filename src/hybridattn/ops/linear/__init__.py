"""The projections around the attention ops."""
