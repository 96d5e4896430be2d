"""The backward pass. `plan` is the host side, and `narrow` and `wide` are the two kernels."""
