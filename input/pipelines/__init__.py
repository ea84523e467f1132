"""Runs a user's tf.data pipeline or `PyDataset` as it is written."""
