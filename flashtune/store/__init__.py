"""Finding, reading, merging and writing profiles."""
