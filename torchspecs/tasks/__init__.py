"""The task registry and the built-in rules."""
