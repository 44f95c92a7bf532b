"""One decoder for every supported family, its checkpoints and artifacts, and generation."""
