"""Gives a run that is out of a card's memory the audit's account of it, and its advice."""

import contextlib
import gc
import math
import traceback
from collections.abc import Iterator
from typing import Any

import tensorflow as tf

from trainer.assembly.out_of_memory import OutOfMemory
from trainer.audit import advice, fit, memory, needs, stand_ins
from trainer.audit.step import PlacedStep
from trainer.base import console, device_names
from trainer.base.errors import RunError
from trainer.cluster import discovery
from trainer.config import rules
from trainer.config.schema import Config
from trainer.devices import cards, setup
from trainer.devices.layout import Layout
from trainer.input.loading import Data


@contextlib.contextmanager
def advised(config: Config, data: Data, layout: Layout) -> Iterator[None]:
    """It surrounds the run's runtime, as it builds the step anew with stand-ins for the cards."""
    try:
        yield
    except (OutOfMemory, tf.errors.InternalError) as error:
        # A copy to a full card, as of a weight's first value, fails as an internal error.
        is_known = isinstance(error, OutOfMemory)
        device = error.device if is_known else layout.towers[0]
        if device_names.kind(device) != "GPU" or config.eager:
            raise
        console.warn("The run has failed. Working out what memory it needs...")
        _release(error)
        try:
            with tf.device(device_names.HOST):
                account = _account(config, data, layout, device, is_known)
        except Exception as failure:  # which must not hide what ended the run
            console.warn(f"The run's memory could not be estimated: {failure!r}")
            account = None
        if account is None:
            raise
        fullest, words = account
        headline = error.headline if is_known else f"Out of memory on {fullest}."
        raise RunError(f"{headline}\n{words}") from None


def _release(error: BaseException | None) -> None:
    """The frames of its traceback hold the run's variables, which keep the cards full."""
    while error:
        traceback.clear_frames(error.__traceback__)
        error = error.__context__
    gc.collect()


def _account(
    config: Config, data: Data, layout: Layout, device: str, is_known: bool
) -> tuple[str, str] | None:
    """The fullest card and what to say. None if memory is neither known nor likely to be why."""
    card, is_cluster = cards.capacity(device), discovery.is_wanted(config)
    config = _without_cluster(config) if is_cluster else config
    if not config.devices and len(set(devices := setup.plan(config).devices)) < len(devices):
        config = config.replace(devices=devices)  # they share cards
    config = stand_ins.with_input_for(config, data, card)
    spec = cards.spec(device, layout)
    with advice.quietly(), stand_ins.imagined(config, data, spec) as experiment:
        needed = needs.of(PlacedStep(experiment), spec)
        gpus, fullest = memory.on_gpus(needed.memory.peaks), needed.fullest
        run = advice.Run.of(config, experiment, gpus[fullest])
    del experiment
    on_gpus = needed._replace(memory=needed.memory._replace(peaks=gpus))
    found = fit.section(on_gpus, dict.fromkeys(gpus, card))
    if not is_known and not fit.tightest(found):
        return None
    lines = [fit.peaks_in_words(found)]
    if card and not fit.tightest(found):
        lines.append(
            f"That is well within a card of {console.size(card)}. The rest went to another "
            "process, or to a library's scratch space."
        )
    elif card:
        lines.append(f"The card has {console.size(card)}.")
    # Whatever the card's size, the run's own peak has proved too much.
    room = fit.SAFE_SHARE * min(card or math.inf, needed.bytes)
    remedies = advice.advise(run, data, room, more_cards=not is_cluster)
    return fullest, "\n".join([*lines, fit.advice_in_words(list(map(fit.entry, remedies)))])


def _without_cluster(config: Config) -> Config:
    """A run of one process with the same variables and micro-batches on a card."""
    workers = len(discovery.find(config).addresses)
    flags: dict[str, Any] = {"reduce": "ordered" if config.reduce == "ordered" else "auto"}
    flags |= dict.fromkeys(("workers", "worker_index", "local_workers", "worker_timeout"))
    if config.strategy == "sharded":  # whose owners are those of all workers
        return config.replace(**flags, towers=rules.towers(config) * workers)
    return config.replace(**flags, strategy="towers", batch_size=-(-config.batch_size // workers))
