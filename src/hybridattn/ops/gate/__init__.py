"""The decay gate of the delta rule."""
