"""The solvers and networks that produce an edit for one frame."""
