"""The trellis encoder."""
