"""The search over recipes: a knowledge graph, and agents that reason over it. docs/search.md describes both."""
