"""One base adapter, the TorchRL env over it, and one folder per simulator."""
