"""The forward pass for head dims past 256."""
