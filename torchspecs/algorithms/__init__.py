"""One file per algorithm, with its loss."""
