"""The options of a run, its loop and its workers."""
