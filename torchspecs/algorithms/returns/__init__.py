"""Returns and advantages, for agents that may wait, die or end on their own."""
