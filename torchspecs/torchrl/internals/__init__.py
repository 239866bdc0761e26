"""What depends on TorchRL's internals. Tests fail if those change."""
