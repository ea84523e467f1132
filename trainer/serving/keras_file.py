"""Exports a .keras file of stock layers and ops, which takes raw inputs and loads in safe mode."""

import copy
import functools
import json
import zipfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import keras

from trainer.assembly.trained import Trained
from trainer.base.errors import UsageError, cause
from trainer.base.keras_internals import layers_in
from trainer.serving import outputs
from trainer.serving.names import CLASS_NAME, INPUTS
from trainer.serving.probes import Probes, for_each_input
from trainer.serving.table_inputs import TableInputs

CLASS_NAMES = "class_names.json"
_INSTEAD = "Export a SavedModel, with an --output that does not end in .keras. Or"


def write(
    trained: Trained, probes: Probes, path: Path, table: TableInputs | None = None
) -> tuple[Any, Any]:
    """Writes, loads and checks the export. Returns its inputs and outputs."""
    model = _assembled(trained, table)
    if foreign := sorted(
        {type(layer).__name__ for layer in layers_in(model) if not _is_stock(layer)}
    ):
        raise UsageError(
            f"A .keras file cannot hold the code of {', '.join(foreign)}. "
            f"{_INSTEAD} give each such "
            "layer or model a method `as_keras(self, inputs)` (docs/after-training.md)."
        )
    try:
        model.save(path)
        with zipfile.ZipFile(path, "a") as archive:
            foreign = sorted(set(_foreign_names(json.loads(archive.read("config.json")))))
            if names := trained.spec.class_names or trained.spec.label_classes:
                archive.writestr(CLASS_NAMES, json.dumps(names))
        loaded = None if foreign else keras.saving.load_model(path, safe_mode=True)
    except (TypeError, ValueError, NotImplementedError) as error:
        raise UsageError(
            f"Keras cannot save and load this model ({cause(error)}). {_INSTEAD} build it from "
            "stock layers."
        ) from error
    if loaded is None:
        raise UsageError(
            f"A .keras file cannot hold the code of {', '.join(foreign)}, which a layer's "
            f"settings name. {_INSTEAD} use one of Keras's own there."
        )
    probes.check(
        loaded,
        "Check that each `as_keras` computes what its layer does, and that an example's outputs "
        "depend neither on chance nor on the rest of its batch.",
    )
    return model.input if isinstance(model.input, dict) else {INPUTS: model.input}, model.output


def _assembled(trained: Trained, table: TableInputs | None) -> keras.Model:
    """The task's own methods, run on symbols, with stock layers in place of the others."""
    task, source = copy.copy(trained.network.task), outputs.loss_source(trained)
    for name, value in vars(task).items():
        if isinstance(value, keras.Layer) and _has_stand_in(value):
            vars(task)[name] = functools.partial(_call_stock, value)

    def symbol(name: str | None, shape: tuple[int, ...], dtype: str) -> keras.KerasTensor:
        return keras.Input(shape, dtype=dtype, name=(name or INPUTS).replace("/", "_"))

    inputs = for_each_input(table.spec if table else trained.spec, symbol)
    try:
        found = outputs.of_raw(task, trained.spec, source, table(inputs) if table else inputs)
        found.pop(CLASS_NAME, None)
        return keras.Model(inputs, found, name="export")
    except Exception as error:
        raise UsageError(
            "A .keras file holds only Keras layers and keras.ops, and the task's `encode`, "
            f"`prepare` or `predict` uses something else ({cause(error)}). {_INSTEAD} "
            "write them with those."
        ) from error


def _call_stock(layer: Any, *args: Any, **kwargs: Any) -> Any:
    if hasattr(layer, "as_keras"):
        # Keras passes `training` and `mask` along by itself.
        own = {key: value for key, value in kwargs.items() if key not in ("training", "mask")}
        return layer.as_keras(*args, **own)
    if isinstance(layer, keras.Sequential) and _has_stand_in(layer):
        return functools.reduce(lambda x, inner: _call_stock(inner, x), layer.layers, args[0])
    if isinstance(layer, keras.Function) and _has_stand_in(layer):
        layer = keras.models.clone_model(
            layer, clone_function=lambda x: x, call_function=_call_stock
        )
    return layer(*args, **kwargs)


def _has_stand_in(layer: Any) -> bool:
    return any(hasattr(inner, "as_keras") for inner in layers_in(layer))


def _is_stock(layer: keras.Layer) -> bool:
    return type(layer).__module__.startswith("keras.") and type(layer) is not keras.layers.Lambda


def _foreign_names(config: Any) -> Iterator[str]:
    """Activations, initializers and the like that load here only because their code is here."""
    if isinstance(config, dict):
        module = config.get("module", "keras")
        if "class_name" in config and (module or "").partition(".")[0] != "keras":
            is_function = isinstance(config.get("config"), str)
            yield config["config"] if is_function else config["class_name"]
        config = list(config.values())
    if isinstance(config, list):
        for item in config:
            yield from _foreign_names(item)
