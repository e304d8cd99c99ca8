"""Ways to run virtual sites: on Ray through `flwr run`, or in this process."""
