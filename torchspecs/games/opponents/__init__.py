"""Whoever plays the other seats of a game."""
