"""Finds the mask that a simulator offers, wherever it is."""
