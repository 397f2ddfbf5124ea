"""The one description of a layer: a graph of operations, its tensors, and the folder that holds them."""
