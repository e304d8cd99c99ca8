"""How both sides lay out what they send in Flower records."""
