"""What the Triton kernels share: launches and their plans, views, packed batches and facts about a GPU."""
