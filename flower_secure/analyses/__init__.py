"""Analyses of the sites' tables, each a series of bounded sums. No torch and no Flower."""
