"""One folder per simulator, with its adapter, its tasks and any use of its internals."""
