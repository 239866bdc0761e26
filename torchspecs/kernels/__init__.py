"""Tuned arithmetic. A property test holds each kernel to the plain definition."""
