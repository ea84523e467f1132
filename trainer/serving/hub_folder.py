"""Writes a pretrained language model as a folder for `transformers`, or its adapters for `peft`."""

import shutil
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import keras
import numpy as np

from trainer.assembly.trained import Trained
from trainer.base import files, keras_internals
from trainer.base.errors import UsageError
from trainer.input import hub
from trainer.models.hub import tensors
from trainer.models.hub.causal import CausalModel

_COPIED = (
    *("tokenizer.json", "tokenizer_config.json", "special_tokens_map.json"),
    *("generation_config.json", "chat_template.jinja"),
)
_SHARD_BYTES = 1 << 30


def write(trained: Trained, layout: Mapping[str, Any], folder: Path, as_adapter: bool) -> None:
    model, config = trained.network.task.model, trained.runtime.config
    if not isinstance(model, CausalModel):
        raise UsageError("--format=hf is for a run of --model=hf:NAME. Drop it, for a SavedModel.")
    if as_adapter and (not config.lora or config.lora_except or trained.has_own_base):
        raise UsageError(
            "--adapter needs a run that trained only the adapters of --lora, on the model's own "
            "weights. Drop it, for the whole model."
        )
    folder.mkdir()
    (_write_adapters if as_adapter else _write_merged)(model, folder)
    for name in _COPIED:
        if source := hub.optional(model.pretrained, name):
            shutil.copyfile(source, folder / name)
    if template := layout.get("formatter", {}).get("template"):
        files.write_text(folder / "chat_template.jinja", template)


def _write_merged(model: CausalModel, folder: Path) -> None:
    """A shard at a time."""
    adapted = {keras_internals.own_kernel(layer).path: layer for layer in _adapted(model)}
    shards, size = [list[keras.Variable]()], 0
    for weight in (each for each in model.weights if each.path in model.stored):
        if size >= _SHARD_BYTES:
            shards, size = [*shards, []], 0
        shards[-1].append(weight)
        size += 4 * weight.shape.num_elements()
    index, count = dict[str, str](), len(shards)
    for number, weights in enumerate(shards, 1):
        name = f"model-{number:05d}-of-{count:05d}.safetensors" if count > 1 else tensors.SINGLE
        shard = {}
        for weight in weights:
            stored, layer = model.stored[weight.path], adapted.get(weight.path)
            value = np.asarray(layer.kernel if layer else weight, np.float32)
            shard[stored.name] = value.T if stored.is_transposed else value
        _save(shard, folder / name)
        index |= dict.fromkeys(shard, name)
    if count > 1:
        files.write_json(folder / tensors.INDEX, {"metadata": {}, "weight_map": index})
    config = hub.settings(model.pretrained, "config.json")
    config.pop("torch_dtype", None)
    files.write_json(folder / "config.json", config | {"dtype": "float32"})


def _write_adapters(model: CausalModel, folder: Path) -> None:
    layers = {
        model.stored[keras_internals.own_kernel(layer).path].name.removesuffix(".weight"): layer
        for layer in _adapted(model)
    }
    factors = {
        f"base_model.model.{module}.lora_{letter}.weight": np.asarray(factor, np.float32).T
        for module, layer in layers.items()
        for letter, factor in (("A", layer.lora_kernel_a), ("B", layer.lora_kernel_b))
    }
    _save(factors, folder / "adapter_model.safetensors")
    name, first = model.pretrained.removeprefix(hub.PREFIX), next(iter(layers.values()))
    base, _, revision = (name, "", "") if Path(name).is_absolute() else name.partition("@")
    settings = {
        "peft_type": "LORA",
        "task_type": "CAUSAL_LM",
        "base_model_name_or_path": base,
        "revision": revision or None,
        "r": first.lora_rank,
        "lora_alpha": first.lora_alpha,
        "target_modules": list(layers),
        "fan_in_fan_out": model.shape.is_gpt2,
        "inference_mode": True,
    }
    files.write_json(folder / "adapter_config.json", settings)


def _adapted(model: CausalModel) -> Iterator[keras.Layer]:
    return (each for each in keras_internals.layers_in(model) if getattr(each, "lora_enabled", 0))


def _save(arrays: Mapping[str, np.ndarray], path: Path) -> None:
    from safetensors.numpy import save_file

    save_file({name: np.ascontiguousarray(a) for name, a in arrays.items()}, path, {"format": "pt"})
