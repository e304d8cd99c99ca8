"""Sums under a threshold Paillier key that the sites hold."""
