"""A Flower app that sorts medical texts into classes."""
