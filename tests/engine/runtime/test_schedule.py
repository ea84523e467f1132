"""The order of a step's parts, with no graph."""

from typing import NamedTuple

import numpy as np
import pytest

from trainer.batching import BatchSplit
from trainer.engine.runtime import schedule


class Part(NamedTuple):
    stage: int = 0
    is_backward: bool = False
    marks: tuple = ()


def there_and_back(stages):
    return [*map(Part, range(stages)), *(Part(n, True) for n in reversed(range(stages)))]


@pytest.mark.parametrize(("stages", "micro_batches"), [(2, 8), (4, 2), (4, 16)])
def test_stage_s_of_n_has_at_most_n_minus_s_micro_batches_in_flight(stages, micro_batches):
    parts = there_and_back(stages)
    (sweep,) = schedule.sweeps(parts, stages, micro_batches, sharded=False, ordered=False)
    order = sweep.order(micro_batches)
    for stage in range(stages):
        own = [-1 if parts[n].is_backward else 1 for _, n in order if parts[n].stage == stage]
        assert np.cumsum(own).max() == min(stages - stage, micro_batches)
    for index in range(micro_batches):
        assert [n for i, n in order if i == index] == list(range(len(parts)))


@pytest.mark.parametrize("seed", range(40))
def test_the_waves_cover_each_micro_batch_once_and_a_loop_keeps_one_size(seed):
    random = np.random.default_rng(seed)
    stages, replicas, accum = map(int, random.integers(1, [4, 5, 200]))
    split = BatchSplit(int(random.integers(1, 4) * replicas * accum + seed), replicas, accum)
    (sweep,) = schedule.sweeps(there_and_back(stages), stages, accum, bool(seed % 2), False)
    waves = sweep.waves(split, range(replicas))
    indices = [range(each.first, each.first + each.size * each.iterations) for each in waves]
    assert [index for own in indices for index in own] == list(range(accum))
    assert sum(each.size for each in waves) < 4 * schedule.WAVE_PER_STAGE * max(stages - 1, 1)
    for own in indices if sweep.wave < accum else ():
        for first in (split.numbers_of(replica).start for replica in range(replicas)):
            assert len({split.start(first + n + 1) - split.start(first + n) for n in own}) == 1


def test_no_micro_batch_passes_a_global_sum_before_all_have_reached_it():
    parts = [Part(), Part(marks=("sum",)), Part(1), Part(0, True)]
    (sweep,) = schedule.sweeps(parts, 2, 64, sharded=False, ordered=False)
    numbers = [number for _, number in sweep.order(sweep.wave)]
    assert sweep.wave == 64 and numbers == sorted(numbers)


def test_micro_batches_in_a_loop_run_again_for_each_round_of_sums():
    parts = [Part(), Part(marks=("sum",)), Part(), Part(marks=("sum",)), Part()]
    sweeps = schedule.sweeps(parts, 1, 4, sharded=False, ordered=False)
    assert [(len(each.parts), each.wave) for each in sweeps] == [(2, 1), (4, 1), (5, 1)]
