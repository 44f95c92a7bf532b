"""Multiplication by packed matrices."""
