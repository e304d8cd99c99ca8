"""From model updates and metrics to integers, and back."""
