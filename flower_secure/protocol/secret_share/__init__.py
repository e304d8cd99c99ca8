"""Masked sums with dropout repair (Bonawitz et al. 2017, Bell et al. 2020)."""
