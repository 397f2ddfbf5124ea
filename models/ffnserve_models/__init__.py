"""Feed-forward blocks as ordinary PyTorch modules, and readers that fill them from checkpoints."""

from .feed_forward import Block, FeedForward

__all__ = ["Block", "FeedForward"]
