"""Houdini geometry: the JSON schema in its binary and text forms, and classic BGEO."""
