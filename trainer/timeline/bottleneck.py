"""The one sentence that says what holds a step up, and what to try."""

from collections.abc import Mapping
from typing import Any

from trainer.timeline.words import milliseconds

_DOMINANT = 0.25  # a layer with this share of the step is named as the bottleneck
_CALLBACKS = ("PyFunc", "PyFuncStateless", "EagerPyFunc")

Summary = Mapping[str, Any]


def name(summary: Summary, on_mesh: bool) -> dict[str, Any]:
    """`kind` is input, layer, compute, aggregate, update, copies, overhead, other or warm_up."""
    parts, layers = summary["parts_ms"], summary["layers"]
    costs = {
        "copies": summary["copies_ms"],  # first, as it is also inside the others and wins a tie
        "input": parts["input"],
        "compute": parts["forward"] + parts["backward"],
        "aggregate": parts["aggregate"],
        "update": parts["update"],
        "overhead": parts["idle"],
        "other": parts["other"],
    }
    kind, layer = max(costs, key=costs.__getitem__), None
    if costs["copies"] >= costs[kind] / 2 and costs["copies"] >= _DOMINANT * summary["step_ms"]:
        kind = "copies"
    share = f"{costs[kind] / summary['step_ms']:.0%} of the step"
    if (
        kind == "compute"
        and layers[0]["layer"]
        and layers[0]["ms"] >= _DOMINANT * summary["step_ms"]
    ):
        kind, layer, sentence = "layer", layers[0]["layer"], _of_layer(summary)
    elif kind == "compute":
        largest = f"layer {layers[0]['layer']}" if layers[0]["layer"] else "the loss and metrics"
        sentence = (
            f"The bottleneck is the model's arithmetic, {share}, of which the largest part is "
            f"{largest} ({layers[0]['ms'] / summary['step_ms']:.0%} of the step)."
        )
    elif kind == "input":
        sentence = _of_input(summary, share)
    elif kind == "overhead" and summary["first"]:
        kind = "warm_up"
        sentence = f"The bottleneck is the first step's set-up, {share}; trace a later one."
    else:
        sentences = _PLAIN | _ON_MESH if on_mesh else _PLAIN
        sentence = "The bottleneck is " + sentences[kind].format(share=share)
    return {"kind": kind, "layer": layer, "sentence": sentence}


_PLAIN = {
    "aggregate": "summing the gradients, with any wait for other workers, {share}; a larger "
    "--batch_size makes it rarer.",
    "update": "the optimizer's update, {share}; try a larger --batch_size, or "
    "--optimizer=lazy_adam for a large embedding.",
    "copies": "copying between devices, {share}; `audit` names the tensors.",
    "other": "ops of no phase, {share}, such as those that XLA left unnamed; --xla=off names them.",
    "overhead": "the time between ops, {share}, as the ops are too small to fill it; try a larger "
    "--batch_size, or XLA if it is off.",
}
# A mesh also exchanges weights and activations, and refuses --xla=off and lazy_adam.
_ON_MESH = {
    "aggregate": "the mesh's collectives, with any wait for other devices, {share}; `audit` counts "
    "them, and `tune` times other meshes.",
    "update": "the optimizer's update, {share}; try a larger --batch_size, or `fsdp` in --mesh.",
    "other": "ops that XLA left unnamed, {share}.",
}


def _of_layer(summary: Summary) -> str:
    top = summary["layers"][0]
    said = (
        f"The bottleneck is layer {top['layer']}: its forward and backward ops take "
        f"{milliseconds(top['ms'])}, {top['ms'] / summary['step_ms']:.0%} of the step"
    )
    if top["type"] in _CALLBACKS:
        return f"{said}, in a Python callback; write it with TensorFlow ops."
    if top["device"].startswith("CPU") and any(d.startswith("GPU") for d in summary["busy"]):
        return f"{said}, on {top['device']} and not on a GPU; `audit` says why."
    return f"{said}."


def _of_input(summary: Summary, share: str) -> str:
    known = summary["input"]
    if known["wait_ms"] < summary["parts_ms"]["input"] / 2:
        return (
            f"The bottleneck is the input's work inside the step (gathering, `prepare` and "
            f"augmentation), {share}."
        )
    return (
        f"The bottleneck is the input: a step waits {milliseconds(known['wait_ms'])} for its "
        "batch, "
        f"{known['wait_ms'] / summary['step_ms']:.0%} of its time; use --input=resident if the "
        "data fits, or --feed_workers for a generator."
    )
