"""Processes: listening, loading, draining, supervising and logging. It knows nothing of routes."""
