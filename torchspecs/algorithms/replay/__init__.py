"""The replay buffer, and the transitions that are drawn from it."""
