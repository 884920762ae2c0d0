"""Volumes and particles on the device: upload a frame, advect an edit, apply an edit."""
