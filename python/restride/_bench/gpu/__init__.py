"""The suites that need a GPU."""
