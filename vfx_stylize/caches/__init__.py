"""Frame sequences and file formats. Nothing here imports PyTorch or Warp."""
