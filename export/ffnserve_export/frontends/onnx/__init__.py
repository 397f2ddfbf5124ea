"""What is done with an ONNX model, whether it was a file or was traced: proving, lifting, or keeping it opaque."""
