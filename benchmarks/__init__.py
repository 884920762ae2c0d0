"""The programs behind docs/figures.md. Run each from the repository root as `python -m benchmarks.NAME`."""
