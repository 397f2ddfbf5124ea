"""What stays in the client of a GGUF model: attention, embeddings and the tokenizer."""
