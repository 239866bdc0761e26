"""Opponents, search, and the outcomes of games."""
