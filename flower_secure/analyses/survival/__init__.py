"""Survival curves, the log-rank test and hazard ratios."""
