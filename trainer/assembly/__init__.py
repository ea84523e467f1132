"""Puts the flags, the data, the task and the engine together as an experiment."""
