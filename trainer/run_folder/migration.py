"""Turns what a file of format 1 holds into format 2, as it is read. It writes nothing.

Every file has its own version, and a resume replaces each one whole. So a folder may have files of
both formats, as after a kill, and still opens.

Format 1 has two dialects. The first ignored `compile`, and its starts record no `optimizer`. A run
may have begun in the first and gone on in the second.
"""

import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from trainer.config import flagfile, values
from trainer.run_folder import json_files, shapes

Json = dict[str, Any]

_NOTICE = (
    "from format 1, under this release's rules, so the run will not match an unbroken one: random "
    "layers draw other numbers"
)
_OF_FIRST_DIALECT = (
    ", and compile()'s loss, masks and added losses now count as in Keras. The optimizer and the "
    "pixel scale stay"
)
_LABELS = {"value": "classes", "regression": "regression"}
_GLUED_TO_A_SPLIT = re.compile(r"(?i)train|test|val")


def of_description(found: Json, path: Path) -> Json:
    """run.json, which lies at `path`."""
    began_in_first = "optimizer" not in found
    new = found | {"format_version": 2}
    new["starts"] = [_start(each) for each in found.get("starts") or [found | {"step": 0}]]
    # The first dialect divided every array of bytes, and the second spared some models.
    new["pixels"] = {json_files.ANY_KEY: "scale" if began_in_first else "scale unless rescaled"}
    if "experiment" in found:
        new["experiment"] = flagfile.all_shown(found["experiment"])
    if "data" in found:
        new["data"] = _data(found, path, began_in_first)
    return new


def of_flags(held: Json, found: Json) -> Json:
    """flags.cfg, to open the model of the run that `found` describes, as run.json has it.

    The first dialect knew fewer names for held-out files, and so may have trained on some. Its
    figures are of the data as it read it. A resume reads by today's rules, and finds other data.
    """
    kind = found["data"]["layout"].get("format")
    is_unsplit = kind in ("images", "table", "tfrecord") and not _had_own_splits(found)
    if "optimizer" in found or not is_unsplit:
        return held
    return held | {
        "dataset_args": {"splits": "none", **values.keywords(held.get("dataset_args", ""))}
    }


def of_results(found: Json) -> Json:
    """summary.json or audit.json, in which a micro-batch was called a shard."""
    new = {"micro_batches" if key == "shards" else key: value for key, value in found.items()}
    return new | ({"xla": "micro_batch"} if found.get("xla") == "shard" else {})


def of_progress(found: Json, start: Mapping[str, Any]) -> tuple[Json, str]:
    """That of a checkpoint which this start saved, and what a resume from it must say."""
    new, notice = of_results(found), _NOTICE
    if start["optimizer"] is None:
        notice += _OF_FIRST_DIALECT
        # Another criterion than a resume's, which therefore judges anew, and keeps this best too.
        if (found.get("best_of") or "").endswith(" loss"):
            new["best_of"] += " without added terms"
            notice += ", and the best checkpoint is judged anew"
    return new, notice


def _start(start: Mapping[str, Any]) -> Json:
    kept = ("step", "devices", "versions", "git", "model_sha256", "optimizer")
    return {key: start.get(key) for key in kept} | {
        "code": start.get("code") or {},
        "intra_op_threads": start.get("intra_op_threads", 0),
        "lora_scales": start.get("lora_scales", {}),
        "follows_compile": start.get("optimizer") is not None and "compile_unused" not in start,
    }


def _data(found: Json, path: Path, began_in_first: bool) -> Json:
    data = dict(found["data"])
    # Format 1 took every array of bytes for pictures, and every whole number for a class.
    data["reading"] = {"pixels": "scale"}
    if "spec" not in data or "layout" not in data:
        return data
    spec, layout = data["spec"], data["layout"]
    if found["experiment"].get("model") == "text_classifier":  # It asked for no encoding.
        data["reading"]["model_args"] = {"encoding": "mixed"}
    label_type = "int64" if spec["num_classes"] else "float32"
    data["spec"] = {
        "label_dtype": None if spec["label_shape"] is None else label_type,
        "labels_given_as": [],
        "float_targets": False,
        "label_classes": None,
    } | spec
    shares = (found["experiment"].get(f"{name}_split", "0.0") for name in ("test", "validation"))
    if spec["num_classes"] and spec["label_shape"] == [] and set(shares) != {"0.0"}:
        data["reading"]["stratify"] = True
    if began_in_first:
        shapes.check_layout(data, path)
        data["reading"] |= _first_reading(found)
    if layout.get("format") == "table":
        _add_table_reading(data["reading"], layout)
    if layout.get("format") == "images" and layout.get("class_names"):
        data["reading"].setdefault("dataset_args", {})["labels"] = "classes"
    if {"pipeline", "padded"} & layout.keys():  # it cut all batches anew, and ran stages in turn
        data["reading"] |= {"rebatch": True, "deterministic_input": True}
    if layout.get("pipeline") == "pass after pass":  # whose unseeded draws were others
        data["fingerprint"] = data["fingerprint"] | {"train": None}
        data.pop("first_batch", None)
    if layout.get("format") == "tfds" and len(spec["label_shape"] or ()) == 3:
        data["fingerprint"] = dict.fromkeys(data["fingerprint"])  # unknown: its masks were blurred
    return data


def _add_table_reading(reading: Json, layout: Json) -> None:
    """Format 1 found no partitions or single quotes, and chose labels where today's would ask."""
    label, arguments = layout.get("label"), reading.setdefault("dataset_args", {})
    arguments |= {"partitions": "none", "quotes": "csv"}
    if label:
        reading["label_column"] = label if isinstance(label, str) else ",".join(label)
        columns = layout.get("label_columns") or {label: layout}
        arguments["classes"] = [name for name in columns if "class_names" in columns[name]]


def _first_reading(found: Json) -> Json:
    """What the first dialect's readers chose, where today's would choose otherwise."""
    layout, reading, arguments = found["data"]["layout"], dict[str, Any](), dict[str, Any]()
    kind, columns = layout.get("format"), layout.get("columns", [])
    if kind == "table" or (kind == "arrays" and any(map(_GLUED_TO_A_SPLIT.search, columns))):
        reading = {"input_columns": columns, "label_column": layout.get("label")}
    if kind == "table" and layout.get("number_type"):
        arguments["dtype"] = layout["number_type"]
    if kind == "table" and layout.get("labels") in _LABELS:
        arguments["labels"] = _LABELS[layout["labels"]]
    if kind == "images" or ["picture", []] in layout.get("features", {}).values():
        arguments["bits"] = 16
    return reading | {"dataset_args": arguments}


def _had_own_splits(found: Json) -> bool:
    """Whether some held-out data was not cut from the training data."""
    held_out = found["data"]["fingerprint"].keys() & {"test", "validation"}
    return any(found["experiment"].get(f"{name}_split") == "0.0" for name in held_out)
