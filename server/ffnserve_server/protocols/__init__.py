"""From bytes to a `Request`, and from a `Result` to bytes. It knows nothing of sockets."""
