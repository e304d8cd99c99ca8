"""Three algorithms beyond FedAvg."""
