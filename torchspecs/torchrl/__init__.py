"""Our envs, policies and losses as TorchRL's, and every use of TorchRL's internals."""
