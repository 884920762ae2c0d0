"""Warp kernels and their PyTorch operators, one source for CPU and CUDA."""
