"""What `train` reaches on other people's tasks, beside their published results."""
