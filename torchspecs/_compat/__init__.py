"""Uses of the internals of Python, torch and Ray."""
