"""A benchmark shot, two reference solvers and the scores that vfx-stylize is measured by.

`simulation`, `style`, `baseline`, `relief`, `tracer` and `scores` work on tensors in memory, on the CPU or on CUDA.
They take only the VGG-16 weights and the built-in style pictures from vfx_stylize, so its solvers and renderers
cannot affect a score. Densities are [x, y, z] with y up, and velocities [3, x, y, z] in voxels per frame. The domain
is one world unit wide.
"""
