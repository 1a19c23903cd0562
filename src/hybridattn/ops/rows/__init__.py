"""Where key rows come from and which of them a query sees, for attention, the indexer and their gradients."""
