"""Every use of another library's internals, one file per library."""
