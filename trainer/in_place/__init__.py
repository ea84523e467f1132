"""Trains a model that the caller holds: `trainer.distribute`, and `trainer.fit` on top of it."""
