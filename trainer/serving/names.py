"""The names of inputs and outputs that mean something to `predict` and `export`."""

INPUTS, OUTPUTS = "inputs", "outputs"  # of a tensor that has no name of its own
LOGITS, PROBABILITIES, CLASS_ID, CLASS_NAME = "logits", "probabilities", "class_id", "class_name"
TOKENS, TEMPERATURE = 300, 0.8  # of a sampled text, by default
