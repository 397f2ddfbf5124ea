"""The clients, and the transports by which they reach a service."""
