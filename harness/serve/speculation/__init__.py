"""Speculative decoding: guesses a reply's next tokens, and has the model check them all in one step."""
