"""Measuring a packed model: KL to the original, perplexity and speed."""
