"""HTTP: the only layer that knows a route, an encoding or a status code."""
