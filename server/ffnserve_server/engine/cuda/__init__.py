"""onnxruntime's CUDA provider, fed through streams of our own. docs/cuda.md describes the whole."""
