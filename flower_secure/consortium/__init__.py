"""The commands that form a consortium, keep its services running, and carry out its jobs."""
