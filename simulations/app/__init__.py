"""The Flower app: its settings, its two halves and its output."""
