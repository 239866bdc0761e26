"""The loss functions as TorchRL's `LossModule`s."""
