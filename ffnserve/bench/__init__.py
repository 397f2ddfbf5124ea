"""Times a model on this machine, beside eager PyTorch."""
