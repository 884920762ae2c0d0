"""Farm jobs, and each scheduler's file format."""
