"""Chooses the input mode, by whether the data fits."""

import collections
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

import psutil

from trainer.base import device_names
from trainer.base.console import size
from trainer.base.errors import UsageError
from trainer.data import Generated
from trainer.devices import cards

from .. import generators
from ..windows import Windows
from .feed import Feed
from .mode import InputMode, InputPlan
from .resident import Resident
from .resident_corpus import ResidentCorpus
from .stream import Stream

# `auto` leaves half of a device to the model. Forced, the data may take nearly all of it.
_AUTO_SHARE, _FORCED_SHARE = 0.5, 0.9
_TAKEN_SHARE = 0.9  # of a card, by TensorFlow
_SMALLEST_CARD = 4 << 30  # assumed where NVML cannot say


class CardLimit(NamedTuple):
    """The most of each card that the run may take, by --gpu_memory_mb or --gpu_memory_fraction."""

    megabytes: int | None = None
    fraction: float | None = None
    of_mesh: Callable[[int], int | None] | None = None  # `Mesh.room`, if the run is on one


def open_mode(asked: str, plan: InputPlan, limit: CardLimit) -> tuple[InputMode, str]:
    """The mode for --input, and why it was chosen."""
    if isinstance(plan.source, Generated):
        return _in_order(asked, plan, plan.source)

    name, why = asked, "as asked"
    if plan.crops:
        _check_crops(asked, plan)
        if asked == "auto":
            name, why = "stream", "each crop is cut from its image's file"
    if name == "auto" and plan.own_rows:  # whatever is free on its host, as all must choose alike
        name, why = "stream", "each worker reads only the rows that it needs"
    if name in ("auto", "resident"):
        forced = name == "resident" or plan.resident_split
        place, need, free = _tightest(plan, len(plan.source), limit)
        fits = need <= (_FORCED_SHARE if forced else _AUTO_SHARE) * (
            free or (need * 2 if forced else _SMALLEST_CARD)
        )
        room = f"{size(free)} free" if free else "an unknown size"
        why = f"it takes {size(need)} of {room} on {place}"
        if forced and not fits:
            other = "" if plan.resident_split else ", or --resident_split over several devices"
            raise UsageError(f"The data cannot be resident: {why}. Use --input=stream{other}.")
        name = "resident" if fits else "stream"
    if name != "resident":
        next(plan.source.chunks(1))  # encode now, once, and not in each reading thread
    if name == "resident" and isinstance(plan.source, Windows):
        return ResidentCorpus(plan), why
    return (Resident if name == "resident" else Stream if name == "stream" else Feed)(plan), why


def _in_order(asked: str, plan: InputPlan, source: Generated) -> tuple[InputMode, str]:
    """Batches that come one after another have one mode: tf.data streams them, and Python feeds."""
    if asked == "resident" or plan.resident_split:
        raise UsageError("A generator's batches cannot be resident. Use --input=feed.")
    is_piped = isinstance(source, generators.Piped)
    name = Stream.name if is_piped else Feed.name
    why = "the pipeline runs as it was written" if is_piped else "the data is generated"
    if asked not in ("auto", name):
        raise UsageError(
            f"--input={asked} would have no effect: {why}, which is `{name}`. Drop it."
        )
    generators.check_workers(source, plan.feed_workers)
    mode = Feed(plan)
    mode.name = name
    return mode, why


def would_be_resident(data_bytes: float, card_bytes: int) -> bool:
    """Under --input=auto, on a card that need not be there."""
    return data_bytes <= _AUTO_SHARE * _TAKEN_SHARE * card_bytes


def _check_crops(asked: str, plan: InputPlan) -> None:
    if asked == "resident" or plan.resident_split:
        raise UsageError(
            "--augment=crop cuts from the full-size images, which cannot be resident. Use "
            "--input=stream, or --augment=shift."
        )
    if plan.storer.encodes:
        raise UsageError(
            "--augment=crop changes each image in each epoch, and the task's `encode` sees it only "
            "once. Move that work to `prepare`, or drop the crop."
        )


def _tightest(plan: InputPlan, examples: int, limit: CardLimit) -> tuple[str, float, int | None]:
    """The memory that resident data would fill most: its name, the bytes needed, and those free."""
    copy = plan.as_resident(plan.sample).bytes_per_example() * examples
    if isinstance(plan.source, Windows):
        copy = plan.source.tokens.nbytes
    if limit.of_mesh:
        return "each device of the mesh", copy, limit.of_mesh(free_bytes("the host", limit) or 0)
    devices = list(plan.devices.values())
    if plan.resident_split:
        copy /= plan.split.replicas
    else:
        devices = list(dict.fromkeys(devices))
    # Logical CPUs all take from the host's memory.
    copies = collections.Counter(
        d if device_names.kind(d) == "GPU" else "the host" for d in devices
    )
    uses = [(place, count * copy, free_bytes(place, limit)) for place, count in copies.items()]
    return max(uses, key=lambda use: use[1] / (use[2] or _SMALLEST_CARD))


def free_bytes(place: str, limit: CardLimit) -> int | None:
    if place == "the host":
        return min(psutil.virtual_memory().available, _container_room())
    if limit.megabytes:
        return limit.megabytes << 20
    card = cards.behind(place)  # TensorFlow already holds what NVML would call free
    return int((card.total_mb << 20) * (limit.fraction or _TAKEN_SHARE)) if card else None


def _container_room() -> int:
    """What a cgroup's limit leaves, as the host's figure knows nothing of it."""
    try:
        own = Path("/proc/self/cgroup").read_text().rpartition("0::")[2].strip().lstrip("/")
        folder = Path("/sys/fs/cgroup", own)
        limits = [(group / "memory.max") for group in (folder, *folder.parents)]
        texts = [limit.read_text().strip() for limit in limits if limit.exists()]
        return (
            min(int(text) for text in texts if text != "max") - psutil.Process().memory_info().rss
        )
    except (OSError, ValueError):
        return 2**62
