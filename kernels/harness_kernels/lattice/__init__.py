"""The search for the nearest point of one of ggml's lattices."""
