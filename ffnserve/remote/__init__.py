"""What needs transformers: offloading a model's FFNs, and capturing their inputs."""
