"""Buckets of gradients are summed while the backward pass goes on."""

import pytest
from keras import layers

from tests.engine.keras_models import assert_close, opened, stack, stock
from trainer.assembly.runtime import Runtime
from trainer.audit.step import PlacedStep
from trainer.base import scopes
from trainer.engine.graph import cut

TWO = {"strategy": "replicated", "towers": 2}


def chain():
    return stack(*(layers.Dense(16, "tanh", name=f"d{n}") for n in range(4)), layers.Dense(3))


@pytest.fixture
def as_between_cards(monkeypatch):
    monkeypatch.setattr(Runtime, "sums_travel", True)
    monkeypatch.setattr(cut, "SMALLEST_OVERLAPPED_BYTES", 1200)


def programs_before_each_sum(experiment):
    """For each bucket of gradients, how many XLA programs must end before it is summed."""
    found = []
    for op in PlacedStep(experiment).program.ops:
        if op.type == "AddN" and "gradients" in (scopes.bucket_in(op.name) or ""):
            seen, waiting = set(), [op]
            while waiting:
                if (source := waiting.pop()) not in seen:
                    seen.add(source)
                    waiting += [tensor.op for tensor in source.inputs]
            found.append(len({each.program for each in seen if each.origin.phase == "backward"}))
    return sorted(found)


@pytest.mark.usefixtures("as_between_cards")
def test_each_bucket_waits_only_for_its_own_part_of_the_backward_pass():
    with opened(chain, **TWO, xla="on") as experiment:
        experiment.advance(3)
        assert_close(list(experiment.weights().values()), stock(chain))
        counts = programs_before_each_sum(experiment)
        assert len(counts) == len(experiment.cut.stage_of_block) == 5
        assert counts[:4] == [2, 4, 6, 8]  # of two towers


@pytest.mark.usefixtures("as_between_cards")
@pytest.mark.parametrize("flags", [{"reduce": "ordered"}, {"grad_accum": 2}], ids=str)
def test_the_backward_pass_stays_whole_in_a_fixed_order_and_under_accumulation(flags):
    with opened(chain, **TWO, **flags) as experiment:
        assert experiment.cut is None


def test_it_stays_whole_for_small_gradients(monkeypatch):
    monkeypatch.setattr(Runtime, "sums_travel", True)
    with opened(chain, **TWO) as experiment:
        assert experiment.cut is None
