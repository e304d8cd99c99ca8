"""Designs, families, solvers and metrics, in NumPy and SciPy. They know no site and no protocol."""
