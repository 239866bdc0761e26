"""The training loop, its algorithms and its run folders."""
