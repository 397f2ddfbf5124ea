"""Front ends, which turn blocks, users' modules and files into graphs."""
