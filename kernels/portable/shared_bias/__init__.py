"""Attention at narrow heads under a bias that the whole batch shares, as in Swin and AlphaFold."""
