"""A Keras model as a pure function of its weights."""
