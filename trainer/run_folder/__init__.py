"""A run folder's format: its files, its checkpoints, and how a saved run is found."""
