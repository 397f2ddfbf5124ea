"""Where each family of transformers checkpoints keeps its FFNs."""
