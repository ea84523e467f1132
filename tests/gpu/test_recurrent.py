"""cuDNN's LSTM and GRU are used where they run and give the same result, and nowhere else."""

from pathlib import Path

import numpy as np
import pytest
import tensorflow as tf

from tests.gpu import checks, watched
from tests.support import as_argv, toy

pytestmark = pytest.mark.gpu

PROBES = Path(__file__).with_name("probes.py")


def recurrent(**flags):
    return toy(data="plain_data", **flags) | {"model": f"{PROBES}:recurrent"}


@pytest.mark.parametrize(
    ("flags", "expected"),
    [
        ({}, True),
        ({"model_args": "kind=GRU"}, True),
        ({"devices": "CPU:0", "place": "memory=GPU:0"}, True),
        ({"devices": "CPU:0"}, False),
        ({"devices": "CPU:0", "model_args": "kind=GRU"}, False),
        ({"devices": "GPU:0,CPU:0"}, False),
        ({"place": "memory=CPU:0"}, False),
        ({"model_args": "masked=true"}, False),
        ({"xla": "on"}, False),
    ],
    ids=str,
)
def test_only_a_layer_on_gpus_takes_cudnn(on_gpus, flags, expected):
    assert ("CudnnRNNV3" in on_gpus(watched.traced_ops, recurrent(**flags))) == expected


def test_a_run_on_the_cpu_beside_a_gpu_is_that_of_a_machine_with_none(on_gpus):
    run = on_gpus(watched.training, recurrent(devices="CPU:0"))
    assert checks.gap(run.weights, watched.training(recurrent())) < 1e-5


def test_an_export_made_beside_a_gpu_loads_on_a_cpu(on_gpus, tmp_path):
    flags = recurrent(xla="on", steps=2, run_dir=tmp_path / "run")
    inputs = np.random.default_rng(0).normal(size=(3, 6)).astype("float32")
    np.savez(tmp_path / "new.npz", x=inputs)
    predict = ["predict", "--devices=CPU:0", f"--dataset={tmp_path}/new.npz"]
    for argv in (
        as_argv(flags),
        ["export", flags["run_dir"], f"--output={tmp_path}/export"],
        [*predict, flags["run_dir"], f"--output={tmp_path}/predicted.npz"],
    ):
        code, output, _ = on_gpus(watched.command, argv)
        assert code == 0, output
    assert b"CudnnRNN" not in (tmp_path / "export" / "saved_model.pb").read_bytes()
    exported = tf.saved_model.load(str(tmp_path / "export"))(inputs)["probabilities"]
    expected = np.load(tmp_path / "predicted.npz")["probabilities"]
    np.testing.assert_allclose(exported, expected, atol=1e-6)
