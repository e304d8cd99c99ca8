"""Secure sums of integer vectors, as state machines with no I/O."""
