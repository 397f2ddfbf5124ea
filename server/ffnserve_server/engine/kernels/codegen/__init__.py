"""The small language that kernels are written in, and its compiler."""
