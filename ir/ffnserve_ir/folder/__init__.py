"""The model folder: its manifest and its files."""
