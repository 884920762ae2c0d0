"""The public functions. Each imports its implementation when called, which keeps the package's import fast."""
