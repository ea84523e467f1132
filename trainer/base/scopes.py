"""The name scopes of the step, and how to read them back from an op's name."""

import re
from typing import NamedTuple

PHASES = ("input", "forward", "backward", "aggregate", "update")
GLOBAL_MOMENTS = "global_moments"  # of a synchronised batch norm, a few numbers a channel

# TensorFlow makes a scope unique by adding `_1`, which Keras's layer names also end in. The final
# dot shows where the real name ends.
_MARK = re.compile(r"(?:^|/)(layer|variable|bucket)\.([^/]*)\.(?:_\d+)?(?=/|$)")
_PHASE = re.compile(rf"(?:^|/)({'|'.join(PHASES)})(?:_\d+)?(?=/)")
_TASK_PHASE = re.compile(r"(?:^|/)phase\.(\w+)\.(?:_\d+)?/")
_MICRO_BATCH = re.compile(r"(?:^|/)micro_batch\.(\d+)\.(?:_\d+)?/")
_TOWER = re.compile(r"(?:^|/)tower_(\d+)(?:_\d+)?(?=/)")


class Origin(NamedTuple):
    """Where in the step an op comes from. Any part may be unknown."""

    tower: int | None
    phase: str | None
    layer: str | None  # the path of the innermost layer, or of the one whose variable is served
    variable: str | None  # the path of the variable that the op reads, sums or updates
    task_phase: str | None = None  # the name of its `Phase`
    micro_batch: int | None = None  # its number, in a pipeline


def tower(replica: int) -> str:
    return f"tower_{replica}"


def micro_batch(number: int) -> str:
    return f"micro_batch.{number}."


def task_phase(name: str) -> str:
    """Of one of a task's several updates. `PHASES` are the parts of each."""
    return f"phase.{name}."


def layer(path: str) -> str:
    return f"layer.{_legal(path)}."


def variable(path: str) -> str:
    return f"variable.{_legal(path)}."


def bucket(name: str) -> str:
    return f"bucket.{name}."


def bucket_in(op_name: str) -> str | None:
    """The bucket that an op packs, sums or unpacks."""
    return dict(_MARK.findall(op_name)).get("bucket")


def origin(op_name: str) -> Origin:
    unmarked = _MARK.split(op_name, maxsplit=1)[0] + "/"  # a layer may be called `input`
    found_tower, phase = _TOWER.search(unmarked), _PHASE.search(unmarked)
    marks = {kind: name.replace(">", "/") for kind, name in _MARK.findall(op_name)}
    path = marks.get("variable")
    owner = path.split("/")[-2] if path and "/" in path else None
    return Origin(
        int(found_tower[1]) if found_tower else None,
        phase[1] if phase else None,
        marks.get("layer", owner),
        path,
        updates[1] if (updates := _TASK_PHASE.search(unmarked)) else None,
        int(number[1]) if (number := _MICRO_BATCH.search(unmarked)) else None,
    )


def as_read_back(path: str) -> str:
    """A layer's path as `origin` gives it."""
    return _legal(path).replace(">", "/")


def _legal(path: str) -> str:
    return re.sub(r"[^A-Za-z0-9_.>-]", "_", path.replace("/", ">"))


def without_ours(name: str) -> str:
    """A name from the forward pass, with only the scopes that the user's code and Keras opened."""
    return re.sub(r"^(input|forward)(_\d+)?/|\blayer\.[^/]*\.(_\d+)?/", "", name)
