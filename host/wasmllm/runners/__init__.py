"""The arithmetic of a model: on our own kernels, or through torch."""
