"""The search for the best config of each problem."""
