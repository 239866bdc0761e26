"""Action spaces, groups and their keys, and turning a user's value into a mask."""
