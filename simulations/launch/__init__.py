"""What runs virtual sites on Ray, through `flwr run`."""
