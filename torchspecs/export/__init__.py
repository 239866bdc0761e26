"""ONNX export, one file a target."""
