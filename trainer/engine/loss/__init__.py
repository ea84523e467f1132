"""From a batch and a model's outputs to the loss and the metrics."""
