"""Joins a profile to the placed graphs: who ran what, where and when."""

import dataclasses
import enum
import functools
import math
import re
from collections.abc import Iterator
from dataclasses import dataclass

from trainer.base import scopes
from trainer.timeline.placed import CALLS, RECEIVES, SENDS, Placed
from trainer.timeline.profile import Event, Profile
from trainer.timeline.programs import Programs, program_of

_NOWHERE = scopes.Origin(None, None, None, None)
_COLLECTIVES = ("all-", "reduce-scatter", "collective-", "nccl")


class Role(enum.Enum):
    WORK = enum.auto()  # the device is busy
    WAIT = enum.auto()  # a collective, which is mostly a wait for the other workers
    COPY = enum.auto()  # a copy to or from a GPU
    SEND = enum.auto()  # a tensor passes between devices, as the host sees it
    LAUNCH = enum.auto()  # the host queues an op for a GPU


@dataclass(frozen=True)
class Span:
    """Times are microseconds."""

    role: Role
    device: str  # for a copy or a send, its destination
    start: float
    end: float
    op: str
    type: str
    origin: scopes.Origin
    source: str = ""  # of a copy or a send
    kernel: str = ""  # XLA's instruction, or the GPU's kernel
    bytes: int | None = None

    @property
    def label(self) -> str:
        """Such as `tower_1/backward/conv2/Conv2DBackpropInput`."""
        tower, phase, layer, variable, task_phase, micro_batch = self.origin
        kind = re.sub(r"^_Mkl(Native)?", "", self.type)
        parts = (
            task_phase,
            None if tower is None else scopes.tower(tower),
            None if micro_batch is None else f"micro_batch_{micro_batch}",
            phase,
            variable or layer,
            kind,
        )
        return "/".join(filter(None, parts)) or self.op


def of_step(profile: Profile, placed: Placed, programs: Programs) -> list[Span]:
    """In order of their start. What other threads did meanwhile, such as reading, is left out."""
    ops = [op for op in profile.ops if op.name in placed.devices or _is_the_loop(op, profile)]
    calls = [op for op in ops if op.type in CALLS or _is_the_loop(op, profile)]
    # A call's event is lost if its thread had yet to return from it when the profiler stopped.
    seen = {call.name for call in calls}
    calls += [Event(name, -math.inf, math.inf, 0, {}) for name in placed.calls if name not in seen]
    on_gpus = any(profile.gpus.values())
    found, opened = [], set()

    ran = {(program_of(event), event.stats["hlo_op"]) for event in profile.instructions}
    for event, call in _with_calls(profile.instructions, calls):
        instruction, device = programs.instruction(event, profile), _device(call.name, placed)
        opened.add(id(call))
        holds_others = any((program_of(event), name) in ran for name in instruction.inside)
        if not holds_others and not device.startswith("GPU"):
            origin = _within(call.name, instruction.op)
            names = instruction.op, instruction.type, origin
            found.append(Span(Role.WORK, device, event.start, event.end, *names, kernel=event.name))

    for op in ops:
        device, role = _device(op.name, placed), Role.WORK
        if on_gpus and device.startswith("GPU"):
            role = Role.LAUNCH
        if op.type.startswith("Collective"):
            role = Role.WAIT
        if op.type not in SENDS + RECEIVES and (id(op) not in opened or role is Role.LAUNCH):
            found.append(Span(role, device, op.start, op.end, op.name, op.type, _origin(op.name)))

    found += _sends(ops, placed)
    for gpu, events in profile.gpus.items():
        found += (_on_gpu(gpu, event, profile, placed, programs) for event in events)
    return sorted(found, key=lambda span: span.start)


def on_mesh(profile: Profile, programs: Programs) -> list[Span]:
    """The same for a step that JAX has run. Its events tell their devices themselves."""
    by_device = [(f"CPU:{e.stats.get('device_ordinal', 0)}", e) for e in profile.instructions]
    if any(profile.gpus.values()):  # of which the host's events are only the launches
        by_device = [(gpu, event) for gpu, events in profile.gpus.items() for event in events]
    ran = {(program_of(event), event.stats.get("hlo_op")) for _, event in by_device}
    found = []
    for device, event in (pair for pair in by_device if "hlo_op" in pair[1].stats):
        instruction = programs.instruction(event, profile)
        role, origin, kind = Role.WORK, _origin(instruction.op), instruction.type
        if event.name.startswith(_COLLECTIVES):
            role, origin = Role.WAIT, origin._replace(phase="aggregate")
            kind = event.name.partition(".")[0]
        if not any((program_of(event), name) in ran for name in instruction.inside):
            names = instruction.op, kind, origin._replace(tower=None)
            found.append(Span(role, device, event.start, event.end, *names, kernel=event.name))
    return sorted(found, key=lambda span: span.start)


def _is_the_loop(op: Event, profile: Profile) -> bool:
    """A loop that XLA compiled whole is one op, named after its function."""
    marker = profile.marker
    return op.type.startswith("__inference") and marker is not None and op.line == marker.line


def _device(op_name: str, placed: Placed) -> str:
    return placed.devices.get(op_name, placed.home)


@functools.lru_cache(maxsize=50_000)
def _origin(op_name: str) -> scopes.Origin:
    # An inlined function's arguments are called `Func/.../input/_1`, which is not our phase.
    return _NOWHERE if op_name.startswith("Func/") else scopes.origin(op_name)


def _within(call: str, op_name: str) -> scopes.Origin:
    """Every tower runs the same compiled micro-batch, so only the call knows which this one is."""
    inner, outer = _origin(op_name), _origin(call)
    inner = inner._replace(task_phase=inner.task_phase or outer.task_phase)
    inner = inner._replace(micro_batch=outer.micro_batch)
    return inner if outer.tower is None else inner._replace(tower=outer.tower)


def _with_calls(instructions: list[Event], calls: list[Event]) -> Iterator[tuple[Event, Event]]:
    """Each instruction, and the call that ran it.

    A program starts in its caller's thread and may go on in a pool that all devices share. Each
    device has its own copy of a program, so the first instruction tells whose the rest are.
    """
    running = [
        (event, [call for call in calls if call.start <= event.start <= call.end])
        for event in sorted(instructions, key=lambda event: event.start)
    ]
    # These are known first, or a call that has yet to start its own would be given another's.
    started = {
        id(call): program_of(event)
        for event, around in running
        if (here := [call for call in around if call.line == event.line])
        for call in [max(here, key=lambda call: call.start)]
    }
    for event, around in running:
        program = program_of(event)
        here = [call for call in around if call.line == event.line]
        same = [call for call in around if started.get(id(call)) == program]
        fresh = [call for call in around if id(call) not in started]
        if candidates := here or same or fresh:
            call = max(candidates, key=lambda call: call.start)
            started[id(call)] = program
            yield event, call


def _sends(ops: list[Event], placed: Placed) -> Iterator[Span]:
    """From the moment that both sides are ready, until the receiver has the tensor."""
    receipts: dict[str | None, list[Event]] = {}
    for op in sorted(ops, key=lambda op: op.end):
        if op.type in RECEIVES:
            receipts.setdefault(op.name, []).append(op)
    for send in ops:
        if edge := placed.edges.get(send.name):
            receipt = next(
                (r for r in receipts.get(edge.receiver, []) if r.end >= send.start), send
            )
            start, end = max(send.start, receipt.start), receipt.end
            names = edge.tensor, "", _origin(edge.tensor)
            yield Span(Role.SEND, edge.destination, start, end, *names, source=edge.source)


def _on_gpu(gpu: str, event: Event, profile: Profile, placed: Placed, programs: Programs) -> Span:
    """A kernel or a copy. `tf_op` is the op that launched it, as `name:Type`."""
    op, _, kind = str(event.stats.get("tf_op", "")).partition(":")
    asked = placed.devices.get(op, "")
    device = asked if asked.startswith("GPU") else gpu  # a card may be split into several devices
    origin = _origin(op)
    if "hlo_op" in event.stats:
        instruction = programs.instruction(event, profile)
        op, kind, origin = instruction.op, instruction.type, _within(op, instruction.op)
    if event.name.startswith("nccl") and not origin.phase:  # its own thread launches it, in no op
        kind, origin = "NCCL", origin._replace(phase="aggregate")
    span = Span(
        Role.WORK, device, event.start, event.end, op, kind or event.name, origin, kernel=event.name
    )
    if "memcpy_details" not in event.stats:
        return span
    details = dict(re.findall(r"(\w+):(\S+)", event.stats["memcpy_details"]))
    source, destination = {
        "MemcpyH2D": ("host", device),
        "MemcpyD2H": (device, "host"),
    }.get(event.name, (gpu, f"GPU:{details['dest']}" if "dest" in details else gpu))
    if source == destination:
        return span
    size = int(details["size"]) if "size" in details else None
    return dataclasses.replace(span, role=Role.COPY, device=destination, source=source, bytes=size)
