"""Our envs as TorchRL's, and TorchRL's as ours."""
