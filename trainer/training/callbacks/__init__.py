"""Runs Keras callbacks between calls of the loop, as `fit` would. Start at runner.py."""
