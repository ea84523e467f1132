"""Says what each tensor that crosses devices is, and whether the flags asked for it."""

from typing import NamedTuple

from trainer.audit.ops import ARGUMENT, Crossing, Op, Spec, Tensor
from trainer.audit.predicted import is_gpu
from trainer.audit.step import PlacedStep
from trainer.base import scopes
from trainer.base.device_names import HOST
from trainer.engine.state import homes
from trainer.strategies.buckets import GLOBAL_SUMS, GRADIENTS, WEIGHTS, Bucket

_LARGEST_CONTROL = 64  # bytes: a counter, a rate, a flag or a shape
_KIND_OF_ROLE = {"data": "input", "loop": "control", "optimizer": "state"}
_KIND_OF_PHASE = {"input": "input", "forward": "activation", "backward": "activation_gradient"}
_RESHAPES = ("Reshape", "Squeeze", "ExpandDims")
_SUMMING = ("aggregate", "update")


class Transfer(NamedTuple):
    source: str
    destination: str
    name: str
    layer: str | None
    kind: str
    expected: bool
    spec: Spec
    ends: tuple[Op, ...] = ()  # the op that makes it, then those that take it
    each_step: bool = True
    # The number of the copy that carries it, which a bucket's members share.
    copy: int | None = None

    @property
    def phase(self) -> str | None:
        """Of a task with several."""
        return next(filter(None, (op.origin.task_phase for op in self.ends)), None)


def transfers(step: PlacedStep) -> list[Transfer]:
    """The largest first."""
    moved = {op for op in step.moved() if not _beside_table(step, op)}
    found = [
        transfer._replace(copy=number)
        for number, crossing in enumerate(step.placement.crossings)
        for transfer in _opened(step, _describe(step, crossing, moved))
    ]
    found += [
        Transfer(HOST, device, f"the batch's {spec}", None, "input", True, spec)
        for spec, device in step.fed()
        if device != HOST
    ]
    return sorted(found, key=lambda t: (-t.spec.bytes, t.source, t.destination, t.name))


def host_bytes(step: PlacedStep, found: list[Transfer]) -> int:
    """A step's batch, if Python feeds it, and all else but counters that goes from CPU to GPU."""
    uploads = [t for t in found if t.ends and not is_gpu(t.source) and is_gpu(t.destination)]
    uploaded = sum(t.spec.bytes for t in uploads if t.each_step and t.kind != "control")
    return uploaded + sum(spec.bytes for spec, _ in step.fed())


def host_waits(found: list[Transfer]) -> int:
    """The copies from a GPU to the host in a step. The host queues no more work until each ends."""
    down = (t for t in found if t.each_step and is_gpu(t.source) and not is_gpu(t.destination))
    return len({transfer.copy for transfer in down})


def _opened(step: PlacedStep, transfer: Transfer) -> list[Transfer]:
    """A whole bucket as its members. A piece of one, as a ring sends, keeps the name of its op."""
    named = filter(None, (scopes.bucket_in(op.name) for op in transfer.ends))
    bucket: Bucket | None = step.buckets.get(next(named, ""))
    if bucket is None or not transfer.spec.dtype.is_floating:
        return [transfer]
    network, dtype = step.experiment.network, transfer.spec.dtype

    def kind_of(name: str) -> str:
        is_trained = bucket.kind == GRADIENTS or (
            bucket.kind == WEIGHTS and name in network.trainable
        )
        return bucket.kind if is_trained or bucket.kind == GLOBAL_SUMS else "state"

    whole = transfer._replace(expected=True, kind=kind_of(bucket.first.name))
    if transfer.spec.shape != tuple(bucket.spec.shape):
        return [whole]
    return [
        whole._replace(
            name=member.name,
            layer=network.layer_of(member.name),
            kind=kind_of(member.name),
            spec=Spec(dtype, tuple(member.spec.shape)),
        )
        for member in bucket.members
    ]


def _describe(step: PlacedStep, crossing: Crossing, moved: set[Op]) -> Transfer:
    source, destination, name, spec, tensor, each_step = crossing
    if tensor is None:
        small = spec.shape is not None and spec.bytes <= _LARGEST_CONTROL
        kind = "control" if small else "other"
        return Transfer(source, destination, name, None, kind, small, spec, (), each_step)

    if (tensor.op.type, tensor.port) == ("Conv2DBackpropFilter", 1):
        # oneDNN folds the bias's gradient into the filter's, as a second output.
        biases = [op for op in tensor.op.inputs[2].users() if op.type == "BiasAddGrad"]
        tensor = Tensor(biases[0], 0) if biases else tensor
        spec = tensor.spec
    tensor = tensor.source()
    maker, users = tensor.op, _receivers(step, tensor, destination)
    kind, ends = _kind(step, tensor, users), (maker, *users)
    layer = next((op.origin.layer for op in ends if op.origin.layer), None)
    name = maker.label + (f":{tensor.port}" if tensor.port else "")
    if maker.type == "ReadVariableOp" and (variable := step.variables.of(maker.handle())):
        name, layer = variable.name, variable.layer or layer
    elif maker.type == ARGUMENT and maker not in step.window:
        name = f"a captured {spec}"
    elif kind in ("gradients", "state"):
        name = next((op.origin.variable for op in ends if op.origin.variable), None) or name

    if kind in _KIND_OF_PHASE.values():
        as_placed = {step.placement.devices[op] for op in ends} >= {source, destination}
        expected = as_placed and not _pinned_devices(step).isdisjoint((source, destination))
    else:
        expected = kind != "other"
    expected = expected and (kind == "control" or moved.isdisjoint(ends))
    return Transfer(source, destination, name, layer, kind, expected, spec, ends, each_step)


def _receivers(step: PlacedStep, tensor: Tensor, destination: str) -> list[Op]:
    """The ops for which a tensor is sent. TensorFlow may have dropped reshapes on the way."""
    users = sorted(tensor.users(), key=lambda op: op.name)
    reached = list(users)
    for op in reached:
        if op.type in _RESHAPES and step.placement.devices[op] != destination:
            reached += Tensor(op, 0).users()
    return [op for op in reached if step.placement.devices[op] == destination] or users


def _kind(step: PlacedStep, tensor: Tensor, users: list[Op]) -> str:
    op, spec = tensor.op, tensor.spec
    small = spec.shape is not None and spec.bytes <= _LARGEST_CONTROL
    if op.type == "ReadVariableOp":
        variable = step.variables.of(op.handle())
        return _KIND_OF_ROLE.get(variable.role, variable.role) if variable else "other"
    if op in step.window:
        return "input"
    if op.type in (ARGUMENT, "Const") or op.origin.phase == "update":
        return "control" if small else "gradients" if op.origin.phase == "update" else "other"
    if op.origin.phase == "aggregate" or any(user.origin.phase in _SUMMING for user in users):
        trainable = step.experiment.network.trainable
        for_weights = any(end.origin.variable in trainable for end in (op, *users))
        return "gradients" if for_weights or _sums_gradients(op) else "state"
    if op.origin.phase == "input" and op.origin.variable:  # a replica's rows of the row state
        return "state"
    is_scalar_or_shape = spec.shape == () or (small and op.type in ("Shape", "ShapeN", "Pack"))
    if (small and op.origin.phase is None) or (is_scalar_or_shape and not spec.dtype.is_floating):
        return "control"
    return _KIND_OF_PHASE.get(op.origin.phase or "", "other")


def _sums_gradients(op: Op) -> bool:
    """Whether the backward pass reaches this op through nothing but the summing."""
    seen, waiting = set(), [op]
    while waiting:
        op = waiting.pop()
        if op.origin.phase == "backward":
            return True
        if op not in seen and op.origin.phase in ("aggregate", None):
            seen.add(op)
            waiting += [tensor.op for tensor in op.inputs]
    return False


def _pinned_devices(step: PlacedStep) -> set[str]:
    """Those that --place names, the stages, and those of tables that are read where they live."""
    experiment = step.experiment
    devices = set(experiment.network.layer_pins.values())
    if experiment.pipelining:
        devices.update(experiment.layout.devices)
    for path in experiment.in_place:
        devices.update(homes(experiment.state.weights[path]))
    return {experiment.layout.stands_for.get(device, device) for device in devices}


def _beside_table(step: PlacedStep, op: Op) -> bool:
    variable = step.variables.of(op.handle())
    return variable is not None and variable.name in step.experiment.in_place
