"""`harness bench`: the kernels, or a run's model, beside peers and the limit that the memory sets."""
