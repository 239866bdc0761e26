"""What an env's actions and observations are, as data, and the batches that hold them."""
