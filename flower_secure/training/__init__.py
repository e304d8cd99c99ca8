"""The packaged app, which real hospitals run as well as virtual ones."""
