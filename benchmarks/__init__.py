"""Benchmarks. In a checkout, `python -m benchmarks` runs all, and `-m benchmarks.steps` one."""
