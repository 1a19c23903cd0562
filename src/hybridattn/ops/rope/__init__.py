"""Rotary position embeddings, for whole models on the CPU."""
