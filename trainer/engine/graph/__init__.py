"""Reads and divides a traced step: where its rows meet, its parts, and what XLA compiles."""
