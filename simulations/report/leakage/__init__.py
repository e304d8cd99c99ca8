"""Two attacks, each beside a control without privacy: on the model, and on its training."""
