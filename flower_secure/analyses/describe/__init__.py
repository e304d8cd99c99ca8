"""A study's Table 1. `analysis.py` is the kind, and `exact.py` and `noised.py` its two methods."""
