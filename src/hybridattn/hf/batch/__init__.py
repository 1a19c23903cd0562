"""What a forward pass knows about its batch: padding, packed samples and masks."""
