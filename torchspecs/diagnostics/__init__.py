"""The set-up checker and plots."""
