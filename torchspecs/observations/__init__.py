"""`select_observations`: chooses and prepares what the networks see."""
