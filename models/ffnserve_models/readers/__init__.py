"""Readers that fill blocks from checkpoints, one layer at a time."""
