"""Networks that estimate the value of a state."""
