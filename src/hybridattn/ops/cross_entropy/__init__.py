"""The loss of a language model, for whole models on the CPU."""
