"""What all kernels share: sequences, tile ranges, scores, softmax and dropout.

The jitted helpers that the Gluon kernels call take index vectors and create none, since a Gluon tensor needs a layout.
"""
