"""Sockets. A transport decodes, calls `Service` and encodes, and knows nothing of batches."""
