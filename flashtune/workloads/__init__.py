"""What to tune or benchmark: flashtune.yaml and model configs, turned into problems."""
