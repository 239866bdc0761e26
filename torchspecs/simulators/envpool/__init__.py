"""EnvPool's batches of C++ envs."""
