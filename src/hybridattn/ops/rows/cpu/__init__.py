"""Key rows in CPU kernels."""
