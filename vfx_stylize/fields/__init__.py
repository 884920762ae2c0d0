"""Volumes and points in memory, as NumPy arrays."""
