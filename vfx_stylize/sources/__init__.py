"""Input: shots, frames, cameras, styles and models, found and validated without loading PyTorch."""
