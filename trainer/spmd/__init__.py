"""Runs traced functions on a mesh of devices, through XLA's SPMD partitioner. Start at mesh.py."""
