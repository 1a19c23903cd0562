"""What the Triton kernels share: launching, tensor views, packed batches and the description of a GPU."""
