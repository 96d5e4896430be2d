"""Records the attention calls of a program that knows nothing of flashtune, and sums them up."""
