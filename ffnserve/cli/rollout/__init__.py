"""`ffnserve promote`: checks a version, points a name at it, and waits until a server serves it."""
