"""Checkpoints that reach the disk while training goes on."""

import threading
from pathlib import Path

import numpy as np
import pytest

from tests.support import toy
from trainer import Config, RunError, train
from trainer.assembly.experiment import Experiment
from trainer.run_folder import bundles
from trainer.run_folder.checkpoints import Checkpoints
from trainer.training import wiring, writer

FLAGS = toy("plain", "plain_data", steps=4, xla="off", checkpoint_every=2, optimizer="adam")


@pytest.fixture(params=[False, True], ids=["on a CPU", "as from GPUs"])
def late_part(request, in_tmp, monkeypatch):
    """The first function that runs in the background, by its owner and its name."""
    train(Config(**FLAGS, run_dir="at_once"))
    monkeypatch.setattr(writer, "_BACKGROUND_BYTES", 0)
    monkeypatch.setattr(wiring, "RunWriter", lambda *a: writer.RunWriter(*a[:-1], request.param))
    return (bundles, "write") if request.param else (Checkpoints, "_remove")


def test_it_has_the_state_of_its_step_though_later_steps_came_first(late_part, monkeypatch):
    has_gone_on, stock, advance = threading.Event(), getattr(*late_part), Experiment.advance

    def late(*arguments):
        assert has_gone_on.wait(60)
        stock(*arguments)

    def watched(experiment, steps):
        advance(experiment, steps)
        if experiment.step == 4:
            has_gone_on.set()

    monkeypatch.setattr(*late_part, late)
    monkeypatch.setattr(Experiment, "advance", watched)
    train(Config(**FLAGS, run_dir="late"))
    for step in "24":
        found, wanted = (Checkpoints(Path(run)).open(step).values for run in ("late", "at_once"))
        np.testing.assert_equal(found, wanted)


def test_a_failure_in_the_background_fails_the_run(late_part, monkeypatch):
    def full(*arguments):
        raise OSError(28, "No space left on device")

    monkeypatch.setattr(*late_part, full)
    with pytest.raises(RunError, match="No space left") as raised:
        train(Config(**FLAGS, run_dir="full"))
    assert not list(Path("full/checkpoints").iterdir()) and "is kept" not in str(raised.value)
