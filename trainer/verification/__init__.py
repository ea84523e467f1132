"""Checks that a model trains to the same weights in every way, and as plain Keras trains it."""
