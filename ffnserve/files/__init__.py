"""`ffnserve transform`: streams the vectors in a file through the server, into another file."""
