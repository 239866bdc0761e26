"""Godot games with the Godot RL Agents plugin."""
