"""The block Hadamard transform."""
