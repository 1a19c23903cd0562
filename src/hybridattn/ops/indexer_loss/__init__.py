"""The scores and the loss that train an indexer."""
