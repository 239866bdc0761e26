"""The SMAX battles of JaxMARL."""
