"""Rebuilds a run's task with the weights of a checkpoint. It needs none of the run's data."""

import contextlib
import random
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import keras
import numpy as np

from trainer.assembly import adapted, description, model_loading, on_mesh, phases
from trainer.assembly.loose import LooseVariables
from trainer.assembly.pixel_scale import PixelScale
from trainer.assembly.runtime import Runtime, open_runtime
from trainer.base import internals, keras_internals
from trainer.base.device_names import HOST
from trainer.base.errors import UsageError
from trainer.data import DataSpec, Examples
from trainer.engine.loss import model_steps
from trainer.engine.model import recomputation, recurrent
from trainer.engine.model.network import Network
from trainer.engine.runtime import placement
from trainer.input.stored import Storer
from trainer.run_folder import base_weights, checkpoint_keys, folder, provenance
from trainer.run_folder.checkpoints import Checkpoint, Checkpoints
from trainer.run_folder.saved import SavedRun
from trainer.task import Task


class Trained(NamedTuple):
    network: Network  # `network.task` is the task
    spec: DataSpec
    storer: Storer  # turns raw examples into stored ones
    runtime: Runtime
    step: int
    length: int = 1  # one that the model can take, where the spec leaves it open
    has_own_base: bool = True  # False if its frozen weights are those of the model's own files


@contextlib.contextmanager
def open_trained(run: SavedRun) -> Iterator[Trained]:
    config, spec = run.config, description.spec_in(run.description)
    with open_runtime(config) as runtime, recomputation.skipped():
        with runtime.new_variables():
            network, storer, scale, step, is_own = _rebuilt(run, spec, HOST, as_trained=True)
        scale.settle(network, spec)
        recurrent.drop_unused_state(network.layers.values())
        if not runtime.runs_in_blocks:  # which are fetched from the host as they run
            placement.place_weights(network, runtime.strategy)
        on_mesh.lay_out(runtime, network)
        yield Trained(
            network, spec, storer, runtime, step, _open_length(run.description, spec), is_own
        )


def plain_model(run: SavedRun, of_task: Callable[[Task], keras.Layer]) -> keras.Layer:
    """The model alone, where Keras would make it. The process's devices stay as they are."""
    python_state, numpy_state = random.getstate(), np.random.get_state()
    try:
        with (
            keras_internals.automatic_names_kept(),
            internals.global_seed_kept(),
            model_loading.precision(run.config.precision),
        ):
            return of_task(_rebuilt(run, description.spec_in(run.description), None)[0].task)
    finally:  # building a model seeds them
        random.setstate(python_state)
        np.random.set_state(numpy_state)


def _rebuilt(
    run: SavedRun, spec: DataSpec, device: str | None, as_trained: bool = False
) -> tuple[Network, Storer, PixelScale, int, bool]:
    """With the checkpoint's step and `Trained.has_own_base`.

    `as_trained` gives the model the loss that the run had.
    """
    config = run.config
    checkpoints = Checkpoints(run.path, lazily=config.strategy == "spmd", trains=False)
    checkpoint = checkpoints.open(run.options.checkpoint)
    description.warn_of_edits(run.description, provenance.of_code(config), run.path)
    task = model_loading.load_task(config, spec, run.description["data"]["reading"], device)
    if as_trained and not folder.start_at(run.description, checkpoint.step)["follows_compile"]:
        keras_internals.forget_loss_and_metrics(task.model)
    model_steps.adopt(task)
    storer = Storer(task, config.precision)
    sample = storer(blank_examples(spec, length=_open_length(run.description, spec)))
    scale = PixelScale.recorded(task, sample, run.description["pixels"])
    with model_loading.on(device), adapted.stand_ins(task.model):
        phases.build(task, spec, sample, config)
    network = Network(task, config.place, trains=False)
    with model_loading.on(device):
        adapted.restore(network, checkpoint.adapted)
    adapted.warn_of_empty_vocabularies(network)
    network.assign(_weights(network, checkpoint, run.options.live_weights))
    LooseVariables(network).restore(checkpoint_keys.loose_in(checkpoint.values))
    has_own_base = not network.variables.keys().isdisjoint(
        checkpoint.weights.keys() - set(network.trainable)
    )
    return network, storer, scale, checkpoint.step, has_own_base


def blank_examples(spec: DataSpec, rows: int = 2, length: int = 1) -> Examples:
    def blank(shape: Any, dtype: str) -> np.ndarray:
        shape = [length if size is None else size for size in shape]
        return (
            np.full((rows, *shape), "", object)
            if dtype == "string"
            else np.zeros((rows, *shape), dtype)
        )

    def blanks(shapes: Any, dtypes: Any) -> Any:
        if isinstance(shapes, dict):
            return {name: blank(shape, dtypes[name]) for name, shape in shapes.items()}
        return None if shapes is None else blank(shapes, dtypes)

    return Examples(
        blanks(spec.input_shape, spec.input_dtype), blanks(spec.label_shape, spec.label_dtype)
    )


def _open_length(description: dict[str, Any], spec: DataSpec) -> int:
    """The length to which the training data was padded, under --length_buckets."""
    inputs = description["data"]["layout"].get("inputs", {})
    shapes = spec.input_shape if isinstance(spec.input_shape, dict) else {"": spec.input_shape}
    stored = inputs.get("named", {"": inputs})
    return next((stored[name]["shape"][0] for name, shape in shapes.items() if None in shape), 1)


def _weights(network: Network, checkpoint: Checkpoint, live: bool) -> dict[str, np.ndarray]:
    saved, averages = checkpoint.weights, checkpoint.average
    if live and not averages:
        raise UsageError(
            "--live_weights would have no effect: this run kept no moving average. Drop it."
        )
    base = base_weights.left_to_the_model(checkpoint.values, network.variables, network.view)
    for path in sorted(saved.keys() | (network.variables.keys() - {*network.beside_model, *base})):
        there = saved[path].shape if path in saved else "absent"
        here = tuple(network.variables[path].shape) if path in network.variables else "absent"
        if there != here:
            raise UsageError(
                f"The model no longer fits the checkpoint: {path} is {there} there and {here} "
                "here. Use the model's file as it was in training."
            )
    return saved if live else saved | averages
