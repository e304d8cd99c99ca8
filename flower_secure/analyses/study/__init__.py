"""A study: a plan that each hospital approves once, run as a series of bounded sums."""
