"""Sums whose length and scale follow from public settings, for statistics and analyses."""
