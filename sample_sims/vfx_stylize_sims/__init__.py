"""Small solvers that write sample caches."""
