"""Softmax attention: expanded, absorbed and sparse."""
