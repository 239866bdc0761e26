"""The problems of rl4co."""
