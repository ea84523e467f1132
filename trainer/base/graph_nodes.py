"""Every op that a traced graph can run."""

from typing import Any

import tensorflow as tf


def of(graph: tf.Graph) -> list[Any]:
    """The NodeDefs of the graph, and of the functions that it calls."""
    definition = graph.as_graph_def()
    called = (node for function in definition.library.function for node in function.node_def)
    return [*definition.node, *called]
