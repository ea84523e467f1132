"""Runs the parts of a step's micro-batches on the devices, and sums what they give."""
