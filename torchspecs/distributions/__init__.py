"""Masked distributions, in plain torch."""
