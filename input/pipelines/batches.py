"""The batches that a run takes from its training pipeline."""

import collections
import contextlib
import functools
import itertools
from collections.abc import Callable, Generator, Iterator, Mapping
from dataclasses import dataclass, field

import numpy as np
import tensorflow as tf

from trainer import structures
from trainer.base import console
from trainer.base.errors import UsageError
from trainer.batching import Rows
from trainer.cluster import discovery
from trainer.config import rules
from trainer.config.schema import Config
from trainer.data import Arrays, Examples, Split, join_arrays

from .. import sequences
from ..sources import ragged
from ..sources.request import notify
from .reading import Block, Mark, Pipeline, Place
from .survey import Survey

_KEPT_MARKS = 3  # as reading runs ahead of the steps


@dataclass
class Source:
    """A training pipeline, and what is known of it."""

    survey: Survey
    seen: Pipeline  # one that has been looked at
    fresh: Callable[[], Pipeline]  # gives one at its start, as far as that can be had
    is_repeatable: bool  # whether two that were built began alike
    in_turn: bool  # whether to take any race between its threads away
    keeps_batches: bool  # whether its own batches are the steps'


@dataclass
class PipelineBatches:
    """Its own batches, or else its passes end to end and cut into batches of one size."""

    source: Source
    widths: dict[str, int]  # to which sequences are padded
    as_split: Callable[[Examples], Split]  # checks rows, and converts labels as the layout says
    _marks: collections.deque[Mark] = field(
        default_factory=lambda: collections.deque(maxlen=_KEPT_MARKS)
    )

    def __post_init__(self) -> None:
        self.survey, self._name = self.source.survey, self.source.seen.name
        first = ragged.to_widths(self.survey.head[0], self.widths)
        self._shapes = {key: array.shape[1:] for key, array in sequences.named(first).items()}
        is_uneven = self.source.keeps_batches and self.survey.shapes.open_axes()
        self.head = self.as_split(first if is_uneven else self._joined(self.survey.head))
        self.first_pass: Split = _Lazy(self.survey.rows, self._read_first_pass)
        # Now, as the model's code and its callbacks may hold what the data's function made last.
        self._pipeline, self._is_read = self.source.fresh(), False

    @property
    def epoch_size(self) -> int | None:
        """The examples of a pass, if each of its batches were full."""
        survey = self.survey
        is_by_batch = survey.examples and self.source.keeps_batches
        return survey.blocks * survey.largest_block if is_by_batch else survey.examples

    def rows(self, batch_size: int, done: int) -> Generator[Rows, None, None]:
        """The batch of each step after `done`."""
        if self.source.keeps_batches:
            with contextlib.closing(self._blocks(lambda place: place.blocks - done)) as blocks:
                yield from (self._converted(_numbered(block)) for block in blocks)
            return
        skipped, pending, count = done * batch_size, list[Rows](), 0
        with contextlib.closing(self._blocks(lambda place: place.rows - skipped)) as blocks:
            for block in blocks:
                own = min(block.rows, block.end.rows - skipped)
                pending.append(_numbered(block).part(block.rows - own, own))
                if (count := count + own) >= batch_size:
                    examples, *numbers = zip(*pending, strict=True)
                    rows = Rows(self._joined(list(examples)), *map(np.concatenate, numbers))
                    whole = self._converted(rows.part(0, count - count % batch_size))
                    yield from (
                        whole.part(n, batch_size) for n in range(0, len(whole.ids), batch_size)
                    )
                    pending, count = [rows.part(len(whole.ids), count)], count % batch_size

    def saved(self, done: int, batch_size: int) -> dict[str, np.ndarray]:
        """The iterator's last checkpoint from before that step, if there is one."""
        for place, state in reversed(self._marks.copy()):
            is_past = (
                place.blocks > done if self.source.keeps_batches else place.rows > done * batch_size
            )
            if not is_past and place.blocks:
                return {"place": np.array(place, np.int64), "state": np.frombuffer(state, np.uint8)}
        return {}

    def restore(self, saved: Mapping[str, np.ndarray]) -> None:
        if saved:
            self._marks.append(Mark(Place(*saved["place"].tolist()), saved["state"].tobytes()))

    def fingerprint(self) -> dict[str, str]:
        survey, is_known = self.survey, self.source.is_repeatable
        counted = {"all_train": str(survey.examples)} if survey.examples else {}
        whole = {"pass": survey.contents} if is_known and counted and survey.contents else {}
        return {"train": survey.start if is_known else "unrepeatable"} | counted | whole

    def check_variables(self) -> None:
        """Those that the pipeline advances itself, as a random layer does, are left alone."""
        for number in set(self._pipeline.changed_variables()) - set(self.source.seen.advanced):
            raise UsageError(
                f"The variable {self._pipeline.stages.variables[number].name!r} has changed, and "
                f"{self._name} runs ahead of the steps, so it would see that late. Read it in a "
                "layer or in a task's `augment`, or use trainer.fit."
            )

    def fitted(self, config: Config) -> Config:
        """The config to train with. It says what order the run gets, and whether that repeats."""
        self._tell(config)
        if not self.source.seen.is_batched:
            return config
        if structures.is_one_row(self.survey.head[0].inputs) and (
            rules.towers(config) * config.grad_accum > 1 or discovery.is_wanted(config)
        ):
            raise UsageError(
                f"The arrays in a batch of {self._name} differ in length, as those of merged "
                "graphs do, so it cannot be cut. Train on one tower, with no --grad_accum."
            )
        size = self.survey.largest_block
        # A pass that is one batch may be meant to have larger ones.
        is_all = size == self.survey.examples and size < config.batch_size
        if size == config.batch_size or (is_all and not self.source.keeps_batches):
            return config
        if rules.chosen(config, "batch_size") and not is_all:
            raise UsageError(
                f"{self._name} makes batches of {size}, and --batch_size={config.batch_size}. Make "
                "them agree, drop the flag, or end the pipeline with .unbatch()."
            )
        notify(f"the batch size is {size}, as in the pipeline.")
        return config.replace(batch_size=size)

    def _tell(self, config: Config) -> None:
        name, stages = self._name, self.source.seen.stages
        is_shuffled = stages.shuffles or stages.runs_python
        notify(f"{name} is read in its own order{'' if is_shuffled else ', with no `shuffle`'}.")
        if not self.source.is_repeatable:
            problem = f"{name} gives other examples each time that it starts"
            remedy = "Build it in a function, and seed the generators that its Python code uses."
        elif stages.race and not self.source.in_turn:
            problem = f"{name} depends on the timing of its threads, as {stages.race}"
            remedy = "--deterministic_input mends that, at some cost in speed."
        else:
            if stages.runs_python:
                notify(
                    "it runs Python code, so a resume is exact only if that does the same again."
                )
            return
        if discovery.is_wanted(config):
            raise UsageError(f"{problem}, so workers cannot share its batches. {remedy}")
        console.warn(f"{problem}, so this run cannot be repeated or resumed exactly. {remedy}")

    def _blocks(self, beyond: Callable[[Place], int]) -> Generator[Block, None, None]:
        """Those that end past the steps done. `beyond` says how far a place lies past them."""
        start = next((mark for mark in reversed(self._marks) if beyond(mark.place) <= 0), None)
        self._marks.clear()
        blocks = self._passes(start)
        try:
            try:
                first = next(blocks)
            except tf.errors.OpError:  # the pipeline may have been edited, or its files moved
                if not start:
                    raise
                start, blocks = None, self._passes(None)
                first = next(blocks)
            if (behind := -beyond(start.place if start else Place())) > 0:
                unit = "batches" if self.source.keeps_batches else "examples"
                origin = "its iterator's checkpoint" if start else "its start"
                console.say(f"resume   running the pipeline past {behind:,} {unit}, from {origin}")
            yield from (b for b in itertools.chain([first], blocks) if beyond(b.end) > 0)
        finally:
            blocks.close()

    def _passes(self, start: Mark | None) -> Generator[Block, None, None]:
        if self._is_read:
            self._pipeline.rewind(self.source.seen.advanced)
            self._pipeline = self.source.fresh()
        self._is_read, stages = True, self._pipeline.stages
        in_turn = self.source.in_turn and bool(stages.race or stages.runs_python)
        length = self.survey.blocks if self.survey.examples else None
        return self._pipeline.passes(in_turn, length, start, self._marks.append)

    def _joined(self, blocks: list[Examples]) -> Examples:
        padded = [ragged.to_widths(block, self.widths) for block in blocks]
        shapes = self._shapes
        for key, array in (item for block in padded for item in sequences.named(block).items()):
            if array.shape[1:] != shapes[key]:
                raise UsageError(
                    f"{self._name} gives {key} of shape {array.shape[1:]}, and those seen at the "
                    f"start fit {shapes[key]}. Have it make its own batches, as padded_batch does."
                )
        return Examples(*(join_arrays(np.concatenate, each) for each in zip(*padded, strict=True)))

    def _converted(self, rows: Rows) -> Rows:
        try:
            split = self.as_split(rows.examples)
        except UsageError as error:
            seen = self.survey.labels
            if not seen or not (new := set(rows.examples.labels.ravel().tolist()) - seen):
                raise
            raise UsageError(
                f"{self._name} gives labels such as {max(new)!r}, which its first "
                f"{self.survey.rows:,} examples lack. Name every class, as in "
                "trainer.Dataset(pipeline, class_names=...)."
            ) from error
        return rows._replace(examples=split.take(np.arange(len(split))))

    def _read_first_pass(self) -> Split:
        """Sequences are padded to the longest."""
        pipeline = self.source.seen

        def rows(blocks: Iterator[Block]) -> Iterator[Examples]:
            for block in blocks:
                yield ragged.to_widths(block.examples, self.widths)
                if block.end.rows >= self.survey.rows:
                    return

        with pipeline.looked_at(in_turn=bool(pipeline.stages.race)) as blocks:
            return self.as_split(ragged.gathered(rows(blocks), self._name, True).rows)


def _numbered(block: Block) -> Rows:
    """An example's id is its place in its pass."""
    ids = np.arange(block.end.rows_of_pass - block.rows, block.end.rows_of_pass, dtype=np.int64)
    return Rows(block.examples, ids, np.full_like(ids, block.end.number))


class _Lazy(Split):
    """Most tasks never read the examples that they may initialize themselves from."""

    def __init__(self, size: int, read: Callable[[], Split]) -> None:
        self._size, self._read = size, functools.cache(read)

    def __len__(self) -> int:
        return self._size

    def take(self, rows: np.ndarray) -> Examples:
        return self._read().take(rows)

    def all_labels(self) -> Arrays:
        return self._read().all_labels()
