"""The package that FlashAttention-3 is installed as. The stand-in has no compiled extension in it."""
