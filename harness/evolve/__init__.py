"""The search over recipes: a knowledge graph, proposers and selection."""
