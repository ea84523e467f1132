"""A folder of format 1 whose model is now trained as Keras means it."""

import json
import shutil

import keras
import numpy as np
import pytest
import tensorflow as tf

from tests.runs.format_1_corrected import model
from tests.support import ROOT, saved_weights
from trainer.cli.main import main

# Each folder was written by the first release, which also went on from it to `continued.npz`.
REFUSED = ROOT / "tests/runs/format_1_refused"
FAULTS = {
    "custom_gradient": "its gradient function takes no `variables`",
    "float8": "the values of 2 micro-batches would be added up",
    "float8_clipped": "--clip_norm would change that value",
    "joining_loss": "joins the examples of a batch",
    "joining_term": "joins the examples of a batch",
    "late_weight": "was made after the model was built",
    "lost_state": "seen, which is not among the model's weights",
    "neither_mean_nor_sum": "is neither a mean nor a sum",
    "pixel_labels": "--augment moves an image's pixels and not its labels",
    "probabilities": "last layer gives probabilities",
    "replica_context": "tf.distribute's replica context",
    "short_table": "was given an id outside 0 to 4",
    "stateful": "stateful=True",
    "unfit_compile": "own loss or metrics fail on this data",
}
QUICK = ("joining_loss", "short_table")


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


@pytest.mark.parametrize(
    "case", [pytest.param(c, marks=() if c in QUICK else pytest.mark.slow) for c in FAULTS]
)
def test_one_that_would_now_be_refused_goes_on_as_in_the_release(case, tmp_path, capsys):
    run = shutil.copytree(REFUSED / case, tmp_path / "run")
    assert main([f"--config={run}/flags.cfg", f"--run_dir={run}"]) == 0
    (warning,) = [line for line in capsys.readouterr().err.splitlines() if FAULTS[case] in line]
    assert "began under an earlier release" in warning
    with np.load(run / "weights.npz") as got, np.load(run / "continued.npz") as wanted:
        assert got.keys() == wanted.keys()
        for path in wanted:
            np.testing.assert_allclose(got[path], wanted[path], rtol=1e-5, atol=1e-6, err_msg=path)
    if case != "custom_gradient":  # which the release could not evaluate
        assert main(["eval", str(run), "--json"]) == 0
        evaluated = json.loads(capsys.readouterr().out)["eval"]
        recorded = json.loads((run / "summary.json").read_text())["eval"]
        assert evaluated["loss"] == pytest.approx(recorded["loss"], rel=1e-5)


@pytest.mark.slow
@pytest.mark.parametrize("case", FAULTS)
def test_a_new_run_of_it_is_refused(case, tmp_path, capsys):
    flags = [f"--config={REFUSED / case}/flags.cfg", f"--run_dir={tmp_path}/run"]
    if case == "unfit_compile":  # an error in the user's own code
        with pytest.raises(ValueError, match="loss"):
            main(flags)
    else:
        assert main(flags) == 2
        assert FAULTS[case] in capsys.readouterr().err


@pytest.mark.slow
@pytest.mark.parametrize(
    "case", ["float8", "joining_loss", "late_weight", "lost_state", "stateful", "unfit_compile"]
)
def test_it_is_exported_as_the_classifier_that_it_was_trained_as(case, tmp_path):
    run = shutil.copytree(REFUSED / case, tmp_path / "run")
    assert main(["export", str(run), f"--output={tmp_path}/saved"]) == 0
    outputs = tf.saved_model.load(f"{tmp_path}/saved").signatures["serving_default"]
    assert case == "lost_state" or "probabilities" in outputs.structured_outputs


@pytest.mark.slow
def test_its_first_command_resumes_it_though_a_flag_of_that_is_now_idle(tmp_path, capsys):
    run = shutil.copytree(REFUSED / "smoothed", tmp_path / "run")
    assert main([f"--config={run}/flags.cfg", "--label_smoothing=0.1", f"--run_dir={run}"]) == 0
    assert "the loss is now the one that the model states" in capsys.readouterr().err
