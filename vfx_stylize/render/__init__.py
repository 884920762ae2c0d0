"""Cameras and differentiable renderers."""
