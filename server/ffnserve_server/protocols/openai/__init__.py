"""OpenAI's embeddings API, as we serve it and as we read it from the upstream service."""
