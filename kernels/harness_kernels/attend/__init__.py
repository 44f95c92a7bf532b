"""Causal grouped-query attention, with and without a KV cache."""
