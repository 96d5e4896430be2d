"""Top-k attention, in which each query names its keys, and the indexer that picks them. See docs/topk.md."""
