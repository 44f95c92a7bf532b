"""Measuring a packed model and its kernels: KL to the original, perplexity, tasks, retrieval and speed."""
