"""Measurements and their targets. Run each from the repository root, as `python -m benchmarks.NAME`."""
