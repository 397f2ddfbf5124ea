"""The user's cache of exports: what is in it, who is using it, and what may go."""
