"""Evolves a compression method that fits a language model to a hardware budget."""
