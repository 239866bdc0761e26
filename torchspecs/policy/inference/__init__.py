"""`policy.act` and `policy.value`: from the values of a simulator to a policy, and back."""
