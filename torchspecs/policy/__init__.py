"""Hooks, the actor of each group, and the policies over them."""
