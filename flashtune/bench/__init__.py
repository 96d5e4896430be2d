"""flashtune beside its peers."""
