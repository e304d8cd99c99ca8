"""The built-in scenarios: `catalogue` has their settings, and one module each has the problem."""
