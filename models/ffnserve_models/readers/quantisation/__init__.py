"""Reads the matrices of quantised checkpoints. Each scheme only unpacks its tensors into a `StoredMatrix`."""
