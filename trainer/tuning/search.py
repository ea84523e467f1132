"""Searches the space within a budget, checks the winner's weights, and races it for its place.

A machine's speed drifts, so a time means something only beside another that was just taken. Every
figure here is a ratio from turns that alternate.
"""

import math
import statistics
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Protocol

from trainer.tuning.space import Changes, Setting, Space

LEAST_GAIN = 0.02  # less is a tie, which the original wins
_COST_OF_A_FLAG = 1.01  # a changed flag has to earn this, so that noise adds none
_HOPE = 0.9  # what a change that was never tried is expected to do to the time
_PROMISING = 1.05  # of the best time: a setting that is expected to be slower is not tried
_CLEARLY_SLOWER = 1.4
_DUEL_ROUNDS, _HEAT_ROUNDS, _FINALISTS = 3, 8, 3
_FEWEST_ROUNDS, _USUAL_ROUNDS, _MOST_ROUNDS = 3, 8, 30


class Failed(Exception):
    """A setting was refused, would not fit, raised an error, died or gave no answer in time."""

    def __init__(self, setting: Setting, reason: str) -> None:
        super().__init__(reason)
        self.setting = setting


class Timer(Protocol):
    """Each method raises `Failed` if it has not finished when the clock reads `until`."""

    def now(self) -> float: ...

    def step_seconds(self, setting: Setting, until: float) -> float:
        """Of one short turn. It builds the step first, if that is not at hand."""

    def difference(self, setting: Setting, until: float) -> str:
        """Where its weights differ from the original's beyond rounding; empty if nowhere."""


@dataclass
class Trial:
    setting: Setting
    ratio: float | None = None  # its step's time over the original's
    note: str = ""  # why it is out, if it is


@dataclass
class Result:
    winner: Setting
    trials: list[Trial]
    step_seconds: float  # the original's
    verdict: str
    untried: int = 0  # promising settings that the budget had no time for


@dataclass
class Search:
    space: Space
    timer: Timer
    deadline: float
    build_seconds: float  # that the original took to build and warm up
    on_trial: Callable[[Trial], None] = lambda trial: None
    _trials: dict[Setting, Trial] = field(default_factory=dict)
    _effects: dict[object, float] = field(default_factory=dict)  # of each change, when last made
    _chained: set[Setting] = field(default_factory=set)  # timed beside a best that had been tuned
    _of_original: list[float] = field(default_factory=list)  # the seconds of its step
    _turn: float = 0.0  # the seconds that a turn takes

    def run(self) -> Result:
        """Raises `Failed` only if the original itself cannot be timed."""
        original, started = self.space.original, self.timer.now()
        self._time(original, self.deadline)
        self._turn = self.timer.now() - started
        self._trials[original] = Trial(original, 1.0)
        # The check builds up to four steps, and the heat and the race take the turns.
        needed = 4 * self.build_seconds + 50 * self._turn
        reserve = min(max(needed, self._left() / 4), self._left() / 2)
        self._explore(self.deadline - reserve)
        untried = len(self._promising())
        winner, verdict = self._decide()
        trials = list(self._trials.values())
        return Result(winner, trials, statistics.median(self._of_original), verdict, untried)

    def _explore(self, until: float) -> None:
        """Tries the neighbour that is expected to be fastest, against the best so far."""
        patience = max(4 * self.build_seconds + 8 * self._turn, (until - self.timer.now()) / 4)
        while (queue := self._promising()) and self.timer.now() + self.build_seconds / 2 < until:
            (parent, setting), best = queue[0], self._ranked()[0]
            limit = min(until, self.timer.now() + patience)
            try:
                ratio = self._ratio(best) * self._duel(setting, best, limit)
            except Failed as failure:
                if self.timer.now() >= until:
                    return
                if failure.setting == self.space.original:  # it was sound before
                    failure = Failed(setting, f"the original failed beside it: {failure}")
                if self.timer.now() >= limit:  # it would crawl beside any other flags too
                    self._effects[_change(parent, setting)] = math.inf
                self.on_trial(self._drop(failure))
                continue
            self._effects[_change(parent, setting)] = ratio / self._ratio(parent)
            self._trials[setting] = Trial(setting, ratio)
            self._chained |= set() if best == self.space.original else {setting, best}
            self.on_trial(self._trials[setting])

    def _promising(self) -> list[tuple[Setting, Setting]]:
        """Untried settings, each after the neighbour that speaks for it, the likeliest first."""
        ranked, expected, parents = self._ranked(), dict[Setting, float](), {}
        for parent in ranked:
            for setting in self.space.neighbours(parent):
                if setting not in self._trials and setting not in expected:
                    effect = self._effects.get(_change(parent, setting), _HOPE)
                    expected[setting], parents[setting] = self._score(parent) * effect, parent
        bound = _PROMISING * self._score(ranked[0])
        # Choices interact, so a change that lost narrowly elsewhere is tried on the best too.
        slack = {s: _CLEARLY_SLOWER if parents[s] == ranked[0] else 1 for s in expected}
        queue = sorted(
            (s for s in expected if expected[s] <= bound * slack[s]), key=expected.__getitem__
        )
        return [(parents[setting], setting) for setting in queue]

    def _duel(self, setting: Setting, best: Setting, until: float) -> float:
        ratios: list[float] = []
        while len(ratios) < _DUEL_ROUNDS:
            ratios.append(self._time(setting, until) / self._time(best, until))
            if min(ratios) > _CLEARLY_SLOWER:
                break
        return statistics.median(ratios)

    def _decide(self) -> tuple[Setting, str]:
        original = self.space.original
        if not (finalists := self._contenders()[:_FINALISTS]):
            return original, "Nothing that was tried is faster, so the run's own flags stay."
        if len(finalists) > 1:
            self._heat(finalists, self.timer.now() + self._left() / 3)
        shortest_race = self.build_seconds / 2 + 2 * _FEWEST_ROUNDS * self._turn
        if setting := self._fastest_sound(self.deadline - shortest_race):
            trial, ratios = self._trials[setting], self._race(setting)
            if ratios:
                self._anchor(setting, statistics.geometric_mean(ratios))
            if is_faster(ratios):
                wins = sum(ratio < 1 for ratio in ratios)
                return setting, (
                    f"The winner is {1 / self._ratio(setting):.2f} times as fast, won {wins} of "
                    f"{len(ratios)} rounds against the original, and gives the same weights."
                )
            trial.note = trial.note or (
                "no faster than the original beyond noise"
                if len(ratios) >= _FEWEST_ROUNDS
                else "no time was left to confirm it"
            )
        return original, "No gain could be confirmed, so the run's own flags stay."

    def _anchor(self, setting: Setting, ratio: float) -> None:
        """A setting's better figure corrects all that were found by way of each other."""
        factor = ratio / self._ratio(setting)
        linked = self._chained if setting in self._chained else {setting}
        for each in linked - {self.space.original}:
            self._trials[each].ratio = self._ratio(each) * factor

    def _contenders(self) -> list[Setting]:
        return [setting for setting in self._ranked() if self._ratio(setting) < 1 - LEAST_GAIN]

    def _fastest_sound(self, until: float) -> Setting | None:
        """The first contender that has the original's weights."""
        suspects: list[Changes] = []
        queue = {each: each.changes_from(self.space.original) for each in self._contenders()}
        while queue:
            # After a difference, a part of the same flags comes first, which narrows the blame.
            parts = (s for s in queue if suspects and queue[s].items() <= suspects[0].items())
            setting = next(parts, next(iter(queue)))
            trial, changes = self._trials[setting], queue.pop(setting)
            if any(each.items() <= changes.items() for each in suspects):
                trial.note = "it has flags whose weights differ"
                continue
            try:
                if not (where := self.timer.difference(setting, until)):
                    return setting
                trial.note = f"its weights differ: {where}"
                suspects.append(changes)
            except Failed as failure:
                trial.note = f"its weights could not be checked: {failure}"
                if self.timer.now() >= until:
                    break
        return None

    def _heat(self, finalists: Sequence[Setting], until: float) -> None:
        """Times them anew, side by side, as the best of many noisy figures is flattered."""
        rounds: list[dict[Setting, float]] = []
        try:
            while len(rounds) < _HEAT_ROUNDS and self._has_time(len(finalists), until):
                order = finalists[:: -1 if len(rounds) % 2 else 1]
                rounds.append({setting: self._time(setting, self.deadline) for setting in order})
        except Failed as failure:
            self._drop(failure)
        if len(rounds) >= _FEWEST_ROUNDS:
            first = finalists[0]
            for setting in finalists[1:]:
                against = statistics.median(each[setting] / each[first] for each in rounds)
                self._trials[setting].ratio = self._ratio(first) * against

    def _race(self, setting: Setting) -> list[float]:
        """Fresh rounds against the original, until they are clear or the time is up."""
        original, ratios = self.space.original, list[float]()
        while len(ratios) < _MOST_ROUNDS and self._has_time(2, self.deadline):
            order = (setting, original)[:: -1 if len(ratios) % 2 else 1]
            try:
                seconds = {each: self._time(each, self.deadline) for each in order}
            except Failed as failure:
                if self._left() > 0:
                    self._trials[setting].note = f"the race failed: {failure}"
                    return []
                break
            ratios.append(seconds[setting] / seconds[original])
            is_lost = statistics.geometric_mean(ratios) > 1
            if len(ratios) >= _USUAL_ROUNDS and (is_lost or is_faster(ratios)):
                break
        return ratios

    def _time(self, setting: Setting, until: float) -> float:
        seconds = self.timer.step_seconds(setting, until)
        if setting == self.space.original:
            self._of_original.append(seconds)
        return seconds

    def _drop(self, failure: Failed) -> Trial:
        trial = self._trials.setdefault(failure.setting, Trial(failure.setting))
        trial.note = str(failure)
        return trial

    def _ranked(self) -> list[Setting]:
        return sorted((s for s, trial in self._trials.items() if not trial.note), key=self._score)

    def _score(self, setting: Setting) -> float:
        flags = len(setting.changes_from(self.space.original))
        return self._ratio(setting) * _COST_OF_A_FLAG**flags

    def _ratio(self, setting: Setting) -> float:
        return self._trials[setting].ratio or math.inf

    def _has_time(self, turns: int, until: float) -> bool:
        return self.timer.now() + turns * self._turn < until

    def _left(self) -> float:
        return self.deadline - self.timer.now()


def is_faster(ratios: Sequence[float]) -> bool:
    """Whether the rounds show a gain that is worth having, by a one-sided t test at 2.5%."""
    from scipy import stats

    if len(ratios) < _FEWEST_ROUNDS:
        return False
    logs = [math.log(ratio) for ratio in ratios]
    margin = stats.t.ppf(0.975, len(logs) - 1) * statistics.stdev(logs) / math.sqrt(len(logs))
    mean = statistics.fmean(logs)
    return bool(mean + margin < 0 and mean < math.log(1 - LEAST_GAIN))


def _change(parent: Setting, setting: Setting) -> object:
    return tuple((n, getattr(parent, n), new) for n, new in setting.changes_from(parent).items())
