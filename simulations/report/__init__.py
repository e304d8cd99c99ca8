"""report.html: what a run achieved, what privacy cost, and whether the model leaks."""
