"""The onnxruntime backend: graphs become ONNX models, and those become sessions."""
