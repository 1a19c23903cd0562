"""The choice of experts for each token, for whole models on the CPU."""
