"""Envs with the interface of the StarCraft Multi-Agent Challenge (SMAC)."""
