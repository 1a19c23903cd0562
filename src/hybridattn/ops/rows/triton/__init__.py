"""Key rows in Triton kernels."""
