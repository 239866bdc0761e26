"""Networks whose layers follow the shape of the observation and of the action space."""
