"""A model's weighted mean by way of secure sums, with no Flower in it."""
