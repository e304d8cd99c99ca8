"""The `flower-secure` command, one file a subcommand."""
