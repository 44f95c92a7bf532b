"""Stored work: SQLite for facts, TensorStore for arrays. WORKSPACE.md describes the layout."""
