"""EXL3, the format of exllamav3: its trellis code, and the search for its paths."""
