"""The update: optimizers, learning rates, loss scaling and norms."""
