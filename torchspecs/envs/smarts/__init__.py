"""The SMARTS driving simulator."""
