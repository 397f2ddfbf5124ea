"""What a model folder holds, found without loading it."""
