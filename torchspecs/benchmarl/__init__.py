"""The BenchMARL bridge."""
