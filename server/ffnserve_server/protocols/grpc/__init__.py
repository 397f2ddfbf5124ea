"""The Open Inference Protocol and the standard health service, as protocol buffers."""
