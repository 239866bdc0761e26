"""The `Env` and `Layer` interfaces, and the base of every simulator's adapter."""
