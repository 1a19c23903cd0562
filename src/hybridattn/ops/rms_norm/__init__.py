"""The plain RMS norm, for whole models on the CPU."""
