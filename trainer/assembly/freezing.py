"""--freeze and --lora: which of a built model's weights are trained."""

import contextlib
from collections.abc import Iterator, Sequence

import keras

from trainer.base import keras_internals
from trainer.base.errors import UsageError
from trainer.config.schema import Config
from trainer.engine.model.network import Network
from trainer.task import Task

_DENSE = (keras.layers.Dense, keras.layers.EinsumDense)


def apply(task: Task, config: Config) -> None:
    network = Network(task, trains=False)

    def matching(patterns: Sequence[str], flag: str) -> dict[int, keras.Layer]:
        """With the layers inside them."""
        paths = (path for pattern in patterns for path in network.matching(pattern, flag))
        found = (keras_internals.layers_in(network.layers[path]) for path in paths)
        return {id(layer): layer for inner in found for layer in inner}

    for layer in matching(config.freeze, "freeze").values():
        layer.trainable = False
    if config.lora:
        every = {id(layer): layer for layer in keras_internals.layers_in(task.model)}
        whole, wanted = (
            matching(config.lora_except, "lora_except"),
            matching(config.lora_layers, "lora_layers"),
        )
        frozen = [layer for key, layer in every.items() if key not in whole]
        adapted = [
            layer
            for layer in frozen
            if isinstance(layer, _DENSE) and layer.trainable and id(layer) in (wanted or every)
        ]
        if not adapted:
            raise UsageError(
                "--lora finds no Dense or EinsumDense layer to adapt that is not frozen. Check "
                "--lora_layers, or drop --lora."
            )
        _with_adapters(
            frozen, adapted, {id(w) for each in whole.values() for w in each.weights}, config
        )
    if not task.model.trainable_weights:
        raise UsageError("--freeze leaves nothing to train. Narrow its patterns.")


def _with_adapters(
    frozen: list[keras.Layer], adapted: list[keras.Layer], kept: set[int], config: Config
) -> None:
    for layer in frozen:
        if isinstance(layer, keras.layers.BatchNormalization):  # so that its statistics stay too
            layer.trainable = False
        for weight in (each for each in layer.weights if id(each) not in kept):
            weight.trainable = False
    for number, layer in enumerate(adapted):
        # As in `peft`. Keras's own choice is 2.4 times as large.
        first = keras.initializers.VarianceScaling(
            1 / 3, "fan_in", "uniform", config.seed * 2**16 + number + 1
        )
        try:
            with _beside_kernel(layer):
                layer.enable_lora(config.lora, config.lora_alpha, first)
        except (ValueError, NotImplementedError) as error:
            raise UsageError(
                f"--lora cannot adapt {layer.name}: {error} Leave it out of --lora_layers."
            ) from None


@contextlib.contextmanager
def _beside_kernel(layer: keras.Layer) -> Iterator[None]:
    """Inside, a weight that is added to the layer gets a path like that of its kernel."""
    with contextlib.ExitStack() as stack:
        for outer in keras_internals.own_kernel(layer).path.split("/")[:-2]:
            stack.enter_context(keras.name_scope(outer))
        yield
