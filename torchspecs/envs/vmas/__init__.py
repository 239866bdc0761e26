"""The VMAS simulator."""
