"""Advecting and blending edits between frames."""
