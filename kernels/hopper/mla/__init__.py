"""Decoding against the latent cache of multi-head latent attention (MLA)."""
