"""Gated MLPs and mixtures of them, for whole models on the CPU."""
