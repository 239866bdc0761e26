"""Masks, observations and missions as transforms."""
