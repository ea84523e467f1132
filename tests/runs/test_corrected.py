"""A folder of format 1 whose model is now trained as Keras means it."""

import json
import shutil

import keras
import numpy as np
import pytest

from tests.runs.format_1_corrected import model
from tests.support import ROOT, saved_weights
from trainer.cli.main import main


def test_it_resumes_though_its_model_s_train_step_would_now_be_refused(
    tmp_path, monkeypatch, capsys
):
    run = shutil.copytree(ROOT / "tests/runs/format_1_corrected/run", tmp_path / "run")
    monkeypatch.setattr(keras.Sequential, "train_step", lambda self, data: {}, raising=False)
    assert main([f"--config={run}/flags.cfg", f"--run_dir={run}"]) == 0
    assert "`train_step` is not called" in capsys.readouterr().err
    assert main([f"--config={run}/flags.cfg", f"--run_dir={tmp_path}/new"]) == 2


def test_it_opens_as_it_was_trained_and_a_resume_says_what_changed(tmp_path, capsys):
    """The fixture was written by the first release. Never write it again."""
    run = shutil.copytree(ROOT / "tests/runs/format_1_corrected/run", tmp_path / "run")
    assert main(["eval", str(run), "--json"]) == 0
    _, (images, labels) = model.data()
    kernel, bias = saved_weights(run).values()
    logits = (images.reshape(5, -1) / 255 / 127.5 - 1) @ kernel + bias
    entropy = np.log(np.exp(logits).sum(1)) - logits[np.arange(5), labels]
    wanted = entropy.mean() + 0.1 * np.sum(logits**2) * 6 / 5
    assert json.loads(capsys.readouterr().out)["eval"]["loss"] == pytest.approx(wanted, rel=1e-5)

    flags = [f"--config={run}/flags.cfg", f"--run_dir={run}"]
    assert main([*flags, "--stop_after=4"]) == 0
    said = "".join(capsys.readouterr())
    for words in (
        "--optimizer=adam, whose state the checkpoint has",
        "when they were divided by 255 first",
        "the loss is now the one that the model states",
        "sums over the batch is no longer divided",
        "the best is judged anew",
    ):
        assert words in said
    assert main(flags) == 0
    assert "will not match an unbroken one" not in capsys.readouterr().err
    assert json.loads((run / "summary.json").read_text())["best"]["step"] == 6
