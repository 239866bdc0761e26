"""The tensordict faces of the actors: what TorchRL's collectors and losses call."""
