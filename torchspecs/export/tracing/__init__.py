"""Tracing to ONNX, and the guards around it."""
