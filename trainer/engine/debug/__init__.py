"""The step op by op, for --eager and for the replay of a step that is not finite."""
