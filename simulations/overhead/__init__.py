"""What a round costs: measured by `flower-secure bench`, and predicted by `advise`."""
