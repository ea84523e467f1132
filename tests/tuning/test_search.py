"""The search, on a made-up machine with a clock of its own."""

import dataclasses
import math

import numpy as np
import pytest

from trainer import Config
from trainer.tuning import output
from trainer.tuning.search import Failed, Search, is_faster
from trainer.tuning.space import RunFacts, Space

FACTS = RunFacts(2, 0, "resident", is_generated=False, is_compiled=True, reads_in_place=False)
SPACE = Space(Config(model="mlp", towers=2), FACTS)
EVERYTHING = SPACE.everything()
BUILD, TURN = 2.0, 0.2


@dataclasses.dataclass
class Machine:
    cost: object  # a function of a setting, which gives infinity for one that hangs
    noise: float = 0.0
    seed: int = 0
    differs: object = lambda setting: False
    clock: float = 0.0

    def __post_init__(self):
        self.built, self.checked = {SPACE.original}, []
        self.random = np.random.default_rng(self.seed)

    def now(self):
        return self.clock

    def step_seconds(self, setting, until):
        cost = self.cost(setting)
        self._spend(setting, TURN + BUILD * (setting not in self.built) + (cost > 1e9) * 1e9, until)
        self.built.add(setting)
        drift = 1 + 0.3 * math.sin(self.clock / 20) * bool(self.noise)
        return cost * drift * math.exp(self.random.normal(0, self.noise))

    def difference(self, setting, until):
        self._spend(setting, 2 * BUILD, until)
        self.checked.append(setting)
        return "kernel" * self.differs(setting)

    def _spend(self, setting, seconds, until):
        if self.clock + seconds > until:
            self.clock = max(self.clock, until)
            raise Failed(setting, "given up")
        self.clock += seconds


def searched(machine, budget=180):
    result = Search(SPACE, machine, budget, BUILD).run()
    assert machine.clock <= budget
    assert result.winner == SPACE.original or result.winner in machine.checked
    return result


def landscape(seed):
    """Each value of each flag has a factor, and the best threads depend on the towers."""
    random, factors = np.random.default_rng(seed), {}
    for setting in EVERYTHING:
        for change in setting.changes_from(SPACE.original).items():
            factors.setdefault(change, math.exp(random.normal(0.1, 0.15)))

    def cost(setting):
        own = math.prod(factors[each] for each in setting.changes_from(SPACE.original).items())
        return own * (1.6 if (setting.towers, setting.intra_op_threads) == (1, 1) else 1)

    return cost


def test_it_comes_close_to_an_exhaustive_search_with_a_tenth_of_the_builds():
    gaps = []
    for seed in range(10):
        machine = Machine(cost := landscape(seed), noise=0.02, seed=seed)
        gaps.append(cost(searched(machine).winner) / min(map(cost, EVERYTHING)))
        assert len(machine.built) < len(EVERYTHING) / 10
    assert np.median(gaps) < 1.02 and np.sum(np.array(gaps) > 1.05) <= 1


@pytest.mark.parametrize("seed", range(5))
def test_noise_never_beats_the_original(seed):
    machine = Machine(lambda s: 1 if s == SPACE.original else 1.01, noise=0.1, seed=seed)
    assert searched(machine).winner == SPACE.original


def test_a_tie_keeps_the_original_and_a_winner_has_no_idle_flag():
    assert searched(Machine(lambda s: 0.99 if s.xla == "off" else 1)).winner == SPACE.original
    result = searched(Machine(lambda s: 0.5 if s.xla == "off" else 1, noise=0.003))
    assert result.winner.changes_from(SPACE.original) == {"xla": "off"}
    assert output.table(result, SPACE.original).splitlines()[1].endswith("--xla=off")


def test_it_finds_towers_that_gain_only_with_their_share_of_the_cores():
    facts = dataclasses.replace(FACTS, cores=4)
    space = Space(Config(model="mlp", grad_accum=2), facts, ("towers", "threads"))
    costs = {(2, None): 1.6, (1, 2): 1.6, (2, 2): 0.8}
    machine = Machine(lambda s: costs.get((s.towers, s.intra_op_threads), 1))
    winner = Search(space, machine, 60, BUILD).run().winner
    assert (winner.towers, winner.intra_op_threads) == (2, 2)


def test_it_outlasts_settings_that_hang_or_fail():
    def cost(setting):
        if setting.strategy == "mirrored":
            raise Failed(setting, "it\nfailed")
        return math.inf if setting.xla == "off" else 0.7 if setting.input == "feed" else 1

    result = searched(Machine(cost))
    assert result.winner.changes_from(SPACE.original) == {"input": "feed"}
    assert [trial.note for trial in result.trials if trial.setting.xla == "off"] == ["given up"]
    assert "--strategy=mirrored: it failed" in output.table(result, SPACE.original)


def test_a_faster_setting_with_other_weights_gives_way_to_a_sound_one():
    def cost(setting):
        return (0.5 if setting.xla == "off" else 1) * (0.8 if setting.towers == 1 else 1)

    result = searched(Machine(cost, differs=lambda setting: setting.xla == "off"))
    assert result.winner.changes_from(SPACE.original) == {"towers": 1, "grad_accum": 2}
    assert "its weights differ: kernel" in output.table(result, SPACE.original)


@pytest.mark.parametrize("budget", [0.3, 3, 8, 15, 40])
def test_it_keeps_to_a_short_budget_and_says_that_there_is_more(budget):
    result = searched(Machine(cost := landscape(1)), budget)
    assert cost(result.winner) <= 1 and result.untried


def test_a_race_needs_a_clear_and_worthwhile_gain():
    assert is_faster([0.9, 0.91, 0.89])
    assert not is_faster([0.5, 0.5])
    assert not is_faster([0.99] * 30)
    assert not is_faster([0.6, 1.3, 0.7, 1.2])


def test_the_race_corrects_the_figures_that_rest_on_a_flattering_first_duel():
    def cost(setting):
        return (0.7 if setting.towers == 1 else 1) * (0.8 if setting.xla == "off" else 1)

    def disturbed(setting):
        return cost(setting) * (2 if setting == SPACE.original and machine.clock < 4 else 1)

    result = searched(machine := Machine(disturbed))
    assert cost(result.winner) == pytest.approx(0.56)
    for trial in result.trials:
        assert trial.ratio == pytest.approx(cost(trial.setting))
