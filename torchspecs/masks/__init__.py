"""Rules, hooks and constraints: what is allowed in a state, and the check of an action."""
