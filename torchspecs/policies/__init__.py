"""The hook, the actors and their default networks."""
