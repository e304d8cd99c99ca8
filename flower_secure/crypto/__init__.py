"""Arithmetic and primitives. Nothing here knows about messages or rounds."""
