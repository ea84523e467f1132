"""`eval`, `predict`, `export` and `verify` on GPUs give what they give on the CPU."""

import csv
import json
import re

import numpy as np
import pytest
import tensorflow as tf

from tests.gpu import probes, watched
from tests.gpu.test_sample import SMALL, small
from tests.support import as_argv, toy

pytestmark = pytest.mark.gpu


def succeeded(outcome):
    code, output, ops = outcome
    assert code == 0, output
    return output, ops


def new_examples(model, folder):
    """Raw inputs, and the file that holds them."""
    if model == "text_classifier":
        inputs = probes.texts(5)[0]
        with (folder / "new.csv").open("w", newline="") as file:
            csv.writer(file).writerows([["text"], *inputs[:, None]])
        return inputs, folder / "new.csv"
    inputs = probes.images(5)[0][0]
    np.savez(folder / "new.npz", x=inputs)
    return inputs, folder / "new.npz"


def here(*argv):
    return succeeded(watched.command(argv))[0]


@pytest.fixture
def on_cards(on_gpus):
    return lambda *argv: succeeded(on_gpus(watched.command, argv, cards=2))


def train_and_evaluate(on_cards, model, run, split):
    on_cards(*as_argv(small(model) | {"steps": 2, "towers": 2, "run_dir": run}))
    figures, ops = on_cards("eval", run, "--json", "--towers=2")
    expected = json.loads(here("eval", run, "--json"))[split]
    for name in ("examples", "loss"):  # a rank or a class may hang on a tie that rounding breaks
        assert json.loads(figures)[split][name] == pytest.approx(expected[name], rel=1e-4)
    assert {("GPU:0", "XLA"), ("GPU:1", "XLA")} <= ops


@pytest.mark.parametrize("model", [name for name in SMALL if name != "gpt"])
def test_a_run_on_gpus_is_evaluated_and_served_as_on_the_cpu(on_cards, tmp_path, model):
    run = tmp_path / "run"
    train_and_evaluate(on_cards, model, run, "eval")

    inputs, path = new_examples(model, tmp_path)
    here("predict", run, f"--dataset={path}", f"--output={tmp_path}/cpu.npz")
    _, ops = on_cards("predict", run, f"--dataset={path}", f"--output={tmp_path}/gpu.npz")
    assert any("MatMul" in op for _, op in ops)
    on_cards("export", run, f"--output={tmp_path}/export")
    assert b"device:GPU" not in (tmp_path / "export" / "saved_model.pb").read_bytes()

    name = "hidden" if model == "rbm" else "probabilities"
    expected = np.load(tmp_path / "cpu.npz")[name]
    exported = tf.saved_model.load(str(tmp_path / "export"))(tf.constant(inputs))[name]
    for found in (np.load(tmp_path / "gpu.npz")[name], exported):
        np.testing.assert_allclose(found, expected, atol=1e-5)


def test_a_language_model_on_gpus_is_evaluated_and_writes_as_on_the_cpu(on_cards, tmp_path):
    run = tmp_path / "run"
    train_and_evaluate(on_cards, "gpt", run, "validation")

    prompt = SMALL["gpt"]["dataset"].read_text()[:4]
    sampling = "predict", run, f"--prompt={prompt}", "--tokens=12"
    text, ops = on_cards(*sampling)
    assert text == here(*sampling) and text.startswith(prompt) and len(text) >= 16
    assert any(op == "XLA" or "MatMul" in op for _, op in ops)

    on_cards("export", run, f"--output={tmp_path}/gpu")
    here("export", run, f"--output={tmp_path}/cpu")
    assert b"device:GPU" not in (tmp_path / "gpu" / "saved_model.pb").read_bytes()
    ids = tf.range(8, dtype=tf.int64)[None]
    found, expected = (tf.saved_model.load(str(tmp_path / name))(ids) for name in ("gpu", "cpu"))
    np.testing.assert_allclose(found["logits"], expected["logits"], atol=1e-5)


@pytest.mark.parametrize(("cards", "only"), [(1, ["--only=towers,mirrored,pipeline"]), (2, [])])
def test_verify_checks_every_way(command, cards, only):
    """On one card, the ways that need a second device must find one."""
    output = command("verify", *as_argv(toy("plain", "plain_data", steps=2)), *only, cards=cards)
    assert re.search(r"OK: the same weights in (\d+) of \1 ways\.", output), output


def test_verify_starts_its_workers_before_it_takes_the_card(command, tmp_path):
    flags = toy(data="plain_data", steps=1) | {"model": f"{probes.__file__}:signing_in"}
    log = tmp_path / "log"
    command("verify", "--only=towers,multi_worker", f"--model_args=log={log}", *as_argv(flags))
    builders = log.read_text().split()
    assert builders == sorted(builders, key="verify".__eq__) and {"train", "verify"} == {*builders}
