"""The Flower app, its data, and the launcher that runs it on one machine."""
