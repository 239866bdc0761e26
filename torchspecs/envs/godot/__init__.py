"""Godot games with the Godot RL Agents plugin."""

from torchspecs.envs.godot.adapter import GodotEnv as GodotEnv  # Where old pickles look.
