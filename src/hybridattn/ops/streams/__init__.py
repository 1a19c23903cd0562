"""Hyper-connections, which merge several residual streams into one input, for whole models on the CPU."""
