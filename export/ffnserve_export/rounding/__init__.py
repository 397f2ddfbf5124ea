"""Rounds matrices to a lower precision."""
