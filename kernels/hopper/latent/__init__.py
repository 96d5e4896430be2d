"""Top-k attention over a latent that is K and V, on tiles of 64 rows that two warp groups share by columns."""
