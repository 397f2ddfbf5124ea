"""Our own CPU kernels, generated for the host's CPU with llvmlite. docs/kernels.md explains them."""
