"""The exported step, replayed by JAX on the CPU, gives TensorFlow's weights."""

import dataclasses
import math
from unittest import mock

import keras
import numpy as np
import pytest
import tensorflow as tf
from trainer.input.modes import reading

from benchmarks.replay import check, export, run, timing
from benchmarks.replay.bundle import FLOAT32, MIXED, Bundle
from tests.benchmarks.peers import run_in_peers, skip_without
from tests.language import random_text, written
from tests.support import toy
from trainer import Config, UsageError
from trainer.assembly.experiment import open_experiment

TINY = ["--dataset=fashion_sample", "--images=100", "--batch_size=64", "--widths=8", "--steps=3"]
# The runner's host has neither of these.
WITHOUT_TENSORFLOW = (
    "import runpy, sys; sys.modules.update(tensorflow=None, keras=None);"
    "runpy.run_module('benchmarks.replay.run', run_name='__main__')"
)


def replay(path, *argv):
    done = run_in_peers(WITHOUT_TENSORFLOW, path, "--device=cpu", *argv)
    verdicts = [line.split()[:4] for line in done.stdout.splitlines() if "step 1:" in line]
    assert verdicts, done.stdout + done.stderr
    return done.returncode, {" ".join(name): verdict for verdict, *name in verdicts}, done.stdout


@pytest.fixture(scope="module")
def exported(tmp_path_factory):
    skip_without("jax")
    path = tmp_path_factory.mktemp("replay") / "tiny.npz"
    with mock.patch.object(reading, "_WINDOW_STEPS", 1):  # as a batch of 1024 has, when fed
        assert export.main([str(path), *TINY]) == 0
    return path


@pytest.mark.slow
def test_every_program_reaches_tensorflows_weights_and_is_timed(exported):
    code, verdicts, output = replay(exported, "--rounds=1", "--peers")
    names = [f"replay {p} {mode}" for p in (MIXED, FLOAT32) for mode in ("resident", "feed")]
    assert (code, verdicts) == (0, dict.fromkeys(names, "ok")), output
    assert "first 100 of" in output
    assert "no verdict" in output


def test_pytorch_takes_the_same_steps(exported, tmp_path):
    skip_without("torch")
    dataclasses.replace(Bundle.load(exported), programs=[]).save(tmp_path / "peers.npz")
    code, verdicts, output = replay(tmp_path / "peers.npz", "--rounds=0", "--peers", "eager")
    names = ["PyTorch float64 eager", "PyTorch bfloat16 eager"]
    assert (code, verdicts) == (0, dict.fromkeys(names, "ok")), output


def test_a_perturbed_bundle_fails_and_is_not_timed(exported, tmp_path):
    bundle = Bundle.load(exported)
    _, mixed_fed, float32_resident, _ = bundle.programs
    bundle.programs = [mixed_fed, float32_resident]
    bundle.labels = np.roll(bundle.labels, 1)  # of which only a fed program reads this copy
    for weights in bundle.reached[FLOAT32]:  # as if one rate were 5% higher
        weights["head/kernel"] += 0.05 * (weights["head/kernel"] - bundle.first["head/kernel"])
    bundle.save(tmp_path / "perturbed.npz")
    code, verdicts, output = replay(tmp_path / "perturbed.npz", "--peers")
    assert (code, list(verdicts.values())) == (1, ["FAILED", "FAILED"]), output
    assert "median" not in output


@pytest.fixture(scope="module")
def exported_gpt(tmp_path_factory):
    skip_without("jax")
    folder = tmp_path_factory.mktemp("replay_gpt")
    text = written(folder / "a.txt", random_text())
    sizes = ["--model_args=layers=1,heads=2,width=32", "--context=8", "--batch_size=8", "--steps=3"]
    argv = [str(folder / "gpt.npz"), "--config=shakespeare_gpu", f"--dataset={text}", *sizes]
    assert export.main(argv) == 0
    return folder / "gpt.npz"


@pytest.mark.slow
def test_gpts_programs_reach_tensorflows_weights_and_are_timed(exported_gpt):
    code, verdicts, output = replay(exported_gpt, "--rounds=1", "--peers")
    assert (code, list(verdicts.values())) == (0, ["ok"] * 4), output
    assert "fed / resident" in output
    assert "target" not in output


@pytest.mark.slow
def test_pytorch_takes_gpts_steps(exported_gpt, tmp_path):
    skip_without("torch")
    dataclasses.replace(Bundle.load(exported_gpt), programs=[]).save(tmp_path / "peers.npz")
    code, verdicts, output = replay(tmp_path / "peers.npz", "--rounds=0", "--peers", "eager")
    assert (code, list(verdicts.values())) == (0, ["ok"] * 2), output


@pytest.mark.slow
def test_gpt_fails_on_other_windows(exported_gpt, tmp_path):
    bundle = Bundle.load(exported_gpt)
    bundle.programs, bundle.ids = bundle.programs[2:3], bundle.ids[::-1].copy()
    bundle.save(tmp_path / "perturbed.npz")
    code, verdicts, output = replay(tmp_path / "perturbed.npz", "--peers")
    assert (code, list(verdicts.values())) == (1, ["FAILED"]), output


def test_a_custom_call_is_refused():
    class Eigenvalues(keras.layers.Layer):
        def call(self, x):
            call = tf.raw_ops.SelfAdjointEigV2(input=tf.matmul(x, x, transpose_a=True))
            return x * call.e

    def model(spec):
        inputs = keras.Input(spec.input_shape)
        return keras.Model(inputs, keras.layers.Dense(spec.num_classes)(Eigenvalues()(inputs)))

    config = Config(**toy(data="plain_data", xla="on") | {"model": model})
    with open_experiment(config) as experiment, pytest.raises(UsageError, match="calls Eigh"):
        export.program_of(experiment)


def test_an_error_is_measured_against_the_move():
    first = np.full(4, 100.0)
    expected = first + np.array([3e-3, 0, 4e-3, 0])
    assert check.error(first, expected, first) == 1 > max(check.ROUNDED)
    assert check.error(expected + np.eye(4)[1] * 1e-3, expected, first) == pytest.approx(0.2)
    assert check.error(first, first, first) == 0
    assert check.error(expected, first, first) == math.inf
    assert check.error(expected * np.nan, expected, first) == math.inf


def test_rounds_take_turns_and_leave_out_the_warm_up_and_the_reset(monkeypatch):
    clock, turns = [0.0], []

    @dataclasses.dataclass
    class Clocked:
        name: str
        seconds: float

        def reset(self):
            clock[0] += 50

        def run(self, steps):
            clock[0] += steps * self.seconds + 70 * (self.name not in turns)
            turns.append(self.name)

    monkeypatch.setattr(timing.time, "perf_counter", lambda: clock[0])
    times = timing.interleaved({"a": Clocked("a", 1), "b": Clocked("b", 2)}, steps=4, rounds=2)
    assert times == {"a": [1000, 1000], "b": [2000, 2000]}
    assert "".join(turns) == "abbaab"


@pytest.mark.parametrize(
    ("ours", "against_pytorch", "against_target"),
    [(2.0, "1.25 (PyTorch b); the replay is ahead", "0.74; met"), (4.0, "behind", "1.48; missed")],
)
def test_the_table_compares_medians(ours, against_pytorch, against_target):
    times = {
        f"replay {MIXED} resident": [1, ours, 90],
        f"replay {MIXED} feed": [6],
        f"replay {FLOAT32} resident": [8],
        "PyTorch a": [0.1, 3, 3],
        "PyTorch b": [2.5],
    }
    *_, precision, fed, pytorch, target = run.table(times, target_applies=True)
    assert (precision[-4:], fed[-4:]) == (f"{8 / ours:.2f}", f"{6 / ours:.2f}")
    assert pytorch.endswith(against_pytorch)
    assert target.endswith(against_target)


@pytest.mark.parametrize(
    ("main", "argv", "message"),
    [
        (run.main, [], "is not a bundle"),
        (run.main, ["--device=cpu", "--peers", "eager+graph"], "CUDA graphs need a GPU"),
        (run.main, ["--compile_mode=default", "--peers"], "no effect"),
        (export.main, ["--context=8"], "does not apply to --config cifar94"),
        (export.main, ["--config=shakespeare_gpu", "--images=8"], "--images does not apply"),
        (export.main, ["--config=shakespeare_gpu", "--model_args=dropout=0.1"], "no dropout"),
        (export.main, ["--steps=1"], "--steps at least 2"),
        (export.main, ["--dataset=fashion_sample", "--images=999999"], "Lower --images"),
    ],
)
def test_mistakes_are_refused(main, argv, message, tmp_path, capsys):
    with pytest.raises(SystemExit, match="2"):
        main([str(tmp_path / "missing.npz"), *argv])
    assert message in capsys.readouterr().err
