"""The gated RMS norm."""
