"""Text: reading it, generating it, and cutting it into windows."""
