"""Sweeps over flags, and comparisons of runs. Nothing here imports TensorFlow."""
