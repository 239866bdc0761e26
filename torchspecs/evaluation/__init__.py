"""Plays a policy for some episodes, and reports its metrics."""
