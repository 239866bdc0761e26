"""The cheapest way to make each ATen call on arrays that stay in place."""
