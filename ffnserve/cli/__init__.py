"""The `ffnserve` command, with a module for each subcommand."""
