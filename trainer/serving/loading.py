"""`trainer.load`: a run's trained model, for use in the caller's own process."""

import os
from collections.abc import Callable, Mapping
from typing import Any

from trainer.base import stores, user_code
from trainer.base.errors import UsageError
from trainer.config import layers, stored
from trainer.config.flag import parse_all
from trainer.config.schema import FLAGS
from trainer.devices.startup import load_tensorflow
from trainer.run_folder import folder, saved


def load(
    run_dir: str | os.PathLike[str],
    *,
    checkpoint: str | int = "latest",
    live_weights: bool = False,
    model: Callable[..., Any] | str | None = None,
    model_args: Mapping[str, Any] | None = None,
) -> Any:
    """Returns a run's trained Keras model, with the moving average of its weights if it kept one.

    It calls the model's function again, and needs neither the run's data nor its devices. The
    model takes what `Task.prepare` returns. So where the run divided bytes by 255, as `pixels` in
    its run.json says, give it floats from 0 to 1. Where a table's columns became features, the
    model takes the raw columns, as an export does, and the trained one is its last layer.

    Args:
        run_dir: The run folder.
        checkpoint: "latest", "best" or a step.
        live_weights: Whether to take the live weights in place of their average.
        model: The model's function, or "FILE.py:NAME", if it is no longer where the run found it.
            One from a notebook is found by its name, once its cell has run in this kernel.
        model_args: Arguments of that function over the run's own, such as a token, which a run
            does not store.

    Returns:
        The model that the function returned, or its task's `model`, on the default device.

    Raises:
        UsageError: The run, the checkpoint or the function is missing, or they do not fit.
    """
    path = stores.local(run_dir)
    folder.read_description(path)
    load_tensorflow()
    from trainer.assembly import trained
    from trainer.serving.table_inputs import on_raw_rows

    if model is None:
        reference = layers.read_flagfile(path / folder.FLAGS)["model"]
        stored.checked(path, {"model": reference}, ["model"])
        _check_function(reference)
    options = saved.CheckpointOptions(str(path), str(checkpoint), live_weights)
    given: dict[str, Any] = {} if model is None else {"model": model}
    given |= parse_all(FLAGS, {"model_args": model_args})
    run = saved.find(options, (), given)
    return trained.plain_model(run, lambda task: on_raw_rows(task, run.description))


def _check_function(reference: str) -> None:
    try:
        user_code.load(layers.model_reference(reference), "model")
    except UsageError as error:
        place, _, name = reference.rpartition(":")
        cause = str(error)
        if place == "__main__":
            cause = f"It was `{name}` in a notebook or at a prompt, and is not defined in this one."
        raise UsageError(
            f"The run's model is made by a function that cannot be found. {cause} Define it again, "
            "or pass it: trainer.load(run_dir, model=FUNCTION)."
        ) from None
