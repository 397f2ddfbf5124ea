"""HTTP: the connection, the routes, and the explorer."""
