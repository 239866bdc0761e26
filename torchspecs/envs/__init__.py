"""One adapter a simulator, each ending in a plain TorchRL env."""
