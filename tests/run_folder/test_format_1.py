"""Folders of format 1 open whole, and resume under today's rules.

Commit 892b632 wrote those in `format_1_later` and `format_1_vectors`, and 3aec6b0 the others.
`format_1_gave.json` has what 892b632 gave for them. Never write any of them again.
"""

import csv
import io
import json
import shutil
from pathlib import Path

import keras
import numpy as np
import pytest
import tensorflow as tf
from PIL import Image

import trainer
from tests.runs.format_1_corrected import model as corrected
from tests.support import ROOT, largest_difference, records, saved_weights
from trainer.base import hashing
from trainer.cli.main import main
from trainer.engine.micro_batch import MicroBatchFunction
from trainer.randomness import LayerDraws
from trainer.run_folder import folder
from trainer.run_folder.checkpoints import Checkpoints

RUNS = ROOT / "tests" / "runs"
GAVE = json.loads((RUNS / "format_1_gave.json").read_text())
QUICK = ("format_1/run", "format_1_later/counter")
EACH = [pytest.param(name, marks=() if name in QUICK else pytest.mark.slow) for name in GAVE]


@pytest.fixture
def copied(tmp_path, monkeypatch):
    """Gives a copy of a stored run, and moves to the folder that has its data."""

    def copy(name):
        top = shutil.copytree((RUNS / name).parent, tmp_path / "fixture")
        monkeypatch.chdir(top)
        return top / Path(name).name

    return copy


def contents(run):
    return {path: path.read_bytes() for path in run.rglob("[!.]*") if path.is_file()}


def own_flag(run, name):
    return next(x for x in (run / "flags.cfg").read_text().split() if x.startswith(f"--{name}="))


def resume(run, *flags):
    return main([f"--config={run}/flags.cfg", f"--run_dir={run}", *flags])


@pytest.mark.parametrize("name", EACH)
def test_it_gives_what_it_gave_and_is_not_written_to(name, copied, tmp_path, capsys):
    run, gave = copied(name), GAVE[name]
    before = contents(run)

    assert main(["eval", str(run), "--json"]) == 0
    got = json.loads(capsys.readouterr().out)
    assert got["step"] == gave["eval"]["step"]
    assert got["eval"] == pytest.approx(gave["eval"]["eval"], rel=1e-5)

    assert main(["predict", str(run), own_flag(run, "dataset")]) == 0
    rows = list(csv.DictReader(io.StringIO(capsys.readouterr().out)))[:3]
    key = "probabilities" if "probabilities" in gave["predict"] else "outputs"
    values = [[float(v) for k, v in row.items() if k.startswith(key[:5])] for row in rows]
    np.testing.assert_allclose(values, gave["predict"][key], atol=2e-6)

    sums = [np.abs(weight).sum() for weight in trainer.load(run).get_weights()]
    np.testing.assert_allclose(sums, gave["load"], rtol=1e-6, atol=2e-6)

    assert main(["export", str(run), f"--output={tmp_path}/served"]) == 0
    served = tf.saved_model.load(f"{tmp_path}/served").signatures["serving_default"]
    assert key in served.structured_outputs

    assert main(["compare", str(run), str(shutil.copytree(run, tmp_path / "twin"))]) == 0
    assert contents(run) == before
    assert main(["report", str(run)]) == 0


@pytest.mark.parametrize("name", QUICK)
def test_a_new_run_starts_from_its_weights(name, copied, tmp_path):
    run = copied(name)
    frozen = ["--steps=1", "--optimizer=sgd", "--learning_rate=1e-30", "--xla=off"]
    flags = [own_flag(run, "model"), own_flag(run, "dataset"), "--batch_size=4", *frozen]
    assert main([*flags, f"--init_from={run}", f"--run_dir={tmp_path}/new"]) == 0
    got, wanted = saved_weights(tmp_path / "new"), Checkpoints(run).open("latest").weights
    kernels = [path for path in wanted if path.endswith("kernel")]
    assert kernels and all(np.allclose(got[path], wanted[path], 1e-6, 0) for path in kernels)


@pytest.mark.parametrize(
    "name",
    ["format_1_later/counter", pytest.param("format_1_later/rescaling", marks=pytest.mark.slow)],
)
def test_it_resumes_to_the_weights_that_its_release_reached_with_one_notice(name, copied, capsys):
    run = copied(name)
    assert resume(run, "--stop_after=6") == 0
    assert resume(run) == 0
    said = capsys.readouterr()
    assert said.out.count("from format 1") == 1 and "warning" not in said.err
    got, wanted = saved_weights(run), GAVE[name]["resumed"]
    assert got.keys() == wanted.keys()
    for path in wanted:
        # A bias before batch norm has only rounding for a gradient, which RMSprop scales up.
        is_noisy = "counter" in name and path.endswith(("dense/bias", "moving_mean"))
        np.testing.assert_allclose(got[path], wanted[path], atol=2e-3 if is_noisy else 2e-5)
    for file in ("run.json", "summary.json"):
        assert json.loads((run / file).read_text())["format_version"] == 2


def test_it_resumes_to_the_first_release_s_weights_given_its_dropout_masks(copied, monkeypatch):
    def key(function, inputs):
        return hashing.combine(3, function.seed, inputs.number) // 2 * 2**32 + inputs.step

    def dropout(draws, inputs, rate, **_):
        key, counter = tf.bitcast(draws._key()[None], tf.uint64), tf.constant([0, 1], tf.uint64)
        bits = tf.raw_ops.StatelessRandomUniformFullIntV2(
            shape=inputs.shape, key=key, counter=counter, alg=1, dtype=tf.uint32
        )
        keep = (tf.cast(bits, tf.int64) % 2**23) >= int(rate * 2**23)
        return inputs * tf.cast(keep, inputs.dtype) / (1 - rate)

    monkeypatch.setattr(MicroBatchFunction, "_key", key)
    monkeypatch.setattr(LayerDraws, "dropout", dropout)
    monkeypatch.setattr(keras.layers.Dropout, "per_example", True, raising=False)
    run = copied("format_1/run")
    assert resume(run) == 0
    assert largest_difference(saved_weights(run), saved_weights(run.parent)) < 1e-9
    assert [record["step"] for record in records(run)] == [2, 4, 6, 8]
    assert [start["step"] for start in folder.read_description(run)["starts"]] == [0, 5]


def test_one_that_ignored_compile_keeps_its_optimizer_and_pixel_scale(copied, capsys):
    run = copied("format_1_corrected/run")
    assert resume(run, "--stop_after=4") == 0
    assert resume(run) == 0
    said = capsys.readouterr().out
    assert said.count("the best checkpoint is judged anew") == 1
    assert "adam" in folder.read_description(run)["starts"][-1]["optimizer"].lower()
    _, (images, labels) = corrected.data()
    kernel, bias = saved_weights(run).values()
    logits = (images.reshape(5, -1) / 255 / 127.5 - 1) @ kernel + bias
    entropy = np.log(np.exp(logits).sum(1)) - logits[np.arange(5), labels]
    wanted = entropy.mean() + 0.1 * np.sum(logits**2) * 6 / 5
    assert records(run)[-1]["eval"]["loss"] == pytest.approx(wanted, rel=1e-5)


def test_a_resume_that_is_killed_before_it_saves_leaves_the_run_as_it_was(copied, capsys):
    """Then run.json is of format 2, beside a checkpoint and a summary of format 1."""
    name = "format_1_corrected/run"
    run = copied(name)
    resumed = shutil.copytree(run, run.with_name("resumed"))
    assert resume(resumed) == 0
    for file in ("run.json", "flags.cfg"):
        shutil.copy(resumed / file, run)
    capsys.readouterr()
    assert main(["eval", str(run), "--json"]) == 0
    assert json.loads(capsys.readouterr().out)["eval"] == pytest.approx(GAVE[name]["eval"]["eval"])
    assert resume(run) == 0
    assert capsys.readouterr().out.count("from format 1") == 1
    assert largest_difference(saved_weights(run), saved_weights(resumed)) == 0


@pytest.mark.parametrize(
    ("name", "refusal"),
    [
        ("probabilities", "last layer gives probabilities"),
        ("stateful", "stateful=True"),
        ("lost_state", "seen, which is not among the model's weights"),
    ],
)
def test_a_model_that_is_refused_today_is_not_trained_on(name, refusal, copied, capsys):
    run = copied(f"format_1_refused/{name}")
    before = contents(run)
    assert resume(run) == 2
    assert refusal in capsys.readouterr().err and contents(run) == before


def test_one_with_a_flag_or_a_train_step_that_is_refused_today_is_evaluated(copied, monkeypatch):
    run = copied("format_1_refused/smoothed")
    monkeypatch.setattr(keras.Sequential, "train_step", lambda self, data: {}, raising=False)
    assert main(["eval", str(run)]) == 0
    assert resume(run) == 2


def test_one_that_trained_on_its_test_folder_opens_and_does_not_go_on(copied, capsys):
    """Its release took `trainset` and `testset` for classes, and 12-bit scans for 16-bit ones."""
    run = copied("format_1_images/run")
    scans = np.random.default_rng(0).integers(0, 4096, (8, 4, 4), np.uint16)
    for row, scan in enumerate(scans):
        place = Path("scans", ("trainset", "testset")[row // 4], ("cat", "dog")[row % 2])
        place.mkdir(parents=True, exist_ok=True)
        Image.fromarray(scan).save(place / f"{row}.png")
    assert main(["eval", str(run), "--json"]) == 0
    recorded = json.loads((run / "summary.json").read_text())["eval"]
    assert json.loads(capsys.readouterr().out)["eval"] == pytest.approx(recorded, rel=1e-5)
    assert resume(run) == 2


def test_a_run_of_today_is_also_evaluated_by_the_loss_that_it_had(in_tmp, capsys):
    source = (
        "import keras\ndef build(spec):\n    model = keras.Sequential([keras.layers.Dense(3)])\n"
    )
    Path("own.py").write_text(f"{source}    return model\n")
    np.savez("data.npz", x=np.random.default_rng(0).normal(size=(30, 4)), y=np.arange(30) % 3)
    flags = ["--model=own.py:build", "--dataset=data.npz", "--test_split=0.2", "--batch_size=4"]
    assert main([*flags, "--steps=2", "--xla=off", "--run_dir=run"]) == 0
    Path("own.py").write_text(f"{source}    model.compile(loss='hinge')\n    return model\n")
    capsys.readouterr()
    assert main(["eval", "run", "--json"]) == 0
    recorded = json.loads(Path("run/summary.json").read_text())["eval"]
    assert json.loads(capsys.readouterr().out)["eval"] == pytest.approx(recorded, rel=1e-5)


def test_a_table_keeps_the_label_classes_and_columns_that_it_is_asked_about_today(in_tmp, capsys):
    (part := Path("table", "year=2024", "a.csv")).parent.mkdir(parents=True)
    part.write_text("x,age\n" + "".join(f"{row / 7},{row % 30}\n" for row in range(90)))
    told = ["--label_column=age", "--dataset_args=labels=classes,partitions=none"]
    flags = ["--model=mlp", "--dataset=table", "--test_split=0.3", "--stratify", "--steps=2"]
    assert main([*flags, *told, "--run_dir=run"]) == 0
    lines = (stored := Path("run/flags.cfg")).read_text().splitlines(keepends=True)
    stored.write_text("".join(x for x in lines if not x.startswith(("--label_c", "--dataset_a"))))
    assert main(["eval", "run"]) == 2
    described = json.loads((path := Path("run/run.json")).read_text())
    path.write_text(json.dumps(described | {"format_version": 1}))
    capsys.readouterr()
    assert main(["eval", "run", "--json"]) == 0
    assert json.loads(capsys.readouterr().out)["eval"] == pytest.approx(records("run")[-1]["eval"])


def test_word_vectors_in_two_encodings_keep_their_words(copied, capsys):
    run = copied("format_1_vectors/run")
    Path("v.txt").write_bytes(
        b"good 1 0 0.5\nbad 0 1 -0.5\ncaf\xe9 1 1 0\nth\xc3\xa9 0.5 -1 0\n\xd0\xb4\xd0 5 6 1\n"
    )
    assert resume(run) == 0
    assert records(run)[-1]["eval"]["loss"] == pytest.approx(1.862096)  # as 892b632 ends
    assert main(["predict", str(run), "--dataset=t.csv"]) == 0
    assert main([f"--config={run}", "--run_dir=new"]) == 2
    assert "give mixed" in capsys.readouterr().err
