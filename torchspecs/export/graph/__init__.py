"""A policy's inputs and its choice of action, in operations that can be traced."""
