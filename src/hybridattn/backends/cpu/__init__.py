"""The CPU back end: a SIMD vocabulary for Numba, and the means to launch kernels written in it."""
