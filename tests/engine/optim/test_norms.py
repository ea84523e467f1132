"""The norms in the records, against NumPy."""

import numpy as np
import pytest
from keras import layers

import trainer
from tests.engine.keras_models import FLAGS, X, Y, opened, stack
from tests.engine.test_phases import Game
from tests.support import records
from trainer.report import curves, metrics


def build():
    return stack(layers.Dense(5, "tanh", name="hidden"), layers.Dense(3, name="last"))


def by_numpy(weights, steps, clip_norm):
    """For each step of plain descent, the norm of each layer's gradient, and the clipping."""
    w1, b1, w2, b2 = weights = [np.array(each, np.float64) for each in weights]
    for _ in range(steps):
        hidden = np.tanh(X @ w1 + b1)
        odds = np.exp(hidden @ w2 + b2)
        outer = (odds / odds.sum(1, keepdims=True) - np.eye(3)[Y]) / len(X)
        inner = outer @ w2.T * (1 - hidden**2)
        gradients = X.T @ inner, inner.sum(0), hidden.T @ outer, outer.sum(0)
        squares = [np.sum(each**2) for each in gradients]
        factor = min(clip_norm / np.sqrt(sum(squares)), 1) if clip_norm else 1
        yield {"hidden": np.sqrt(sum(squares[:2])), "last": np.sqrt(sum(squares[2:]))}, factor
        for weight, gradient in zip(weights, gradients, strict=True):
            weight -= 0.1 * factor * gradient


@pytest.mark.parametrize(
    "way",
    [
        {"xla": "on", "clip_norm": 0.1},
        {"towers": 2, "variable_device": "balanced"},
        pytest.param({"towers": 2, "strategy": "replicated", "xla": "on"}, marks=pytest.mark.slow),
    ],
)
def test_a_record_has_the_norms_of_its_own_step(tmp_path, way):
    flags = FLAGS | {"steps": 7, "log_every": 3, "eval_every": 0, "norms_by_layer": True} | way
    trainer.train(
        trainer.Config(
            model=lambda spec: build(), dataset=((X, Y), (X, Y)), run_dir=tmp_path, **flags
        )
    )
    wanted = list(by_numpy(build().get_weights(), 7, way.get("clip_norm")))
    assert [record["step"] for record in records(tmp_path)] == [3, 6, 7]
    for record in records(tmp_path):
        norms, factor = wanted[record["step"] - 1]
        assert record["gradient_norm"] == pytest.approx(np.hypot(*norms.values()), rel=1e-4)
        assert record["layer_gradient_norms"] == pytest.approx(norms, rel=1e-4)
        changes = {layer: 0.1 * factor * norm for layer, norm in norms.items()}
        assert record["layer_update_norms"] == pytest.approx(changes, rel=1e-4)
    assert "Update norm by layer" in (tmp_path / "report.html").read_text()


@pytest.mark.slow
def test_each_phase_gives_its_latest_update_however_the_steps_are_run():
    found = []
    for xla, calls in (("on", [3]), ("off", [1, 1, 1])):
        with opened(Game, xla=xla, steps=5) as experiment:
            for count in calls:
                experiment.advance(count)
            found.append(experiment.norms.take())
            assert experiment.norms.take() == {}
            assert not any("norm" in key for key in experiment.state.values())
    assert list(found[0]) == ["critic_gradient_norm", "generator_gradient_norm"]
    assert found[0] == pytest.approx(found[1], rel=1e-4)


def test_norms_are_drawn_on_a_logarithmic_axis():
    given = [{"step": n, "a_layer_update_norms": {"x": 10.0**-n, "y": 0}} for n in (1, 2, 5)]
    (chart,) = metrics.charts(given)
    assert chart.title == "a: update norm by layer"
    assert 'd="M0 5.36L25 27.68L100 94.64"' in curves.grid([chart])
    assert curves.Axis.over_powers([-3, 0], 0.06).ticks[-2] == "0.01"
