"""Recipes and their operators, the Sensitivity Profile, bit allocation and the streamed sweep."""
