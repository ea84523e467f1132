"""The time to read an example, which sizes the windows of `feed` and `stream`."""

from types import SimpleNamespace

import pytest
from trainer.input import loading

from trainer import Config


def test_what_only_the_first_read_costs_is_left_out(monkeypatch):
    costs, spread = [], loading.spread

    def slow_at_first(*arguments):
        examples = spread(*arguments)
        costs.append(0.001 * len(examples.inputs) + (0 if costs else 5))
        return examples

    monkeypatch.setattr(loading, "spread", slow_at_first)
    monkeypatch.setattr(loading, "time", SimpleNamespace(perf_counter=lambda: sum(costs)))
    _, data = loading.open_data(Config(model="mlp", dataset="fashion_sample"))
    assert data.seconds_per_example == pytest.approx(0.001)
