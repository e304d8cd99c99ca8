"""The study kind `regression`: logistic, linear and Poisson, exactly or under DP."""
