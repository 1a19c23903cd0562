"""What the kernels of one kind of hardware share."""
