"""The kernels of every operation but the matrix products."""
