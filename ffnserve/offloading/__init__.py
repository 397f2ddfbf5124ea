"""What needs transformers: offloading a model's FFNs, and capturing their inputs."""

from collections.abc import Iterable

# A choice of layers is a list, a selection such as "0,3-5", or None for all.
Layers = str | Iterable[int | str] | None
