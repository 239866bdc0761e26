"""One file per consumer of an exported model."""
