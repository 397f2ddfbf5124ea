"""ffnserve: an inference server for the feed-forward and gMLP blocks of real models."""

__all__: list[str] = []
