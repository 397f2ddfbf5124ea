"""Admission, limits, validation, batching, models and metrics. It knows no encoding and no status code."""
