"""The default networks: modules that map tensors to tensors."""
