"""Mask-aware objectives."""
