"""A user's `score_mod` or `mask_mod` as plain data: a graph of scalar operations, its text, derivative and ranges."""
