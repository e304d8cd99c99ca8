"""The `flower-secure` command, one file for each subcommand."""
