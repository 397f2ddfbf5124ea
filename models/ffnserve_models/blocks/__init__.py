"""Feed-forward blocks as ordinary PyTorch modules."""
