import json
import types

import pytest
import tensorflow as tf

from tests.support import TOYS
from trainer.bench import kernels, timing
from trainer.cli.main import main

MODEL = [f"--model={TOYS}:plain", f"--dataset={TOYS}:plain_data", "--batch_size=10", "--xla=off"]
QUICK = ["--seconds=0.003"]


def test_every_figure_follows_from_its_time(capsys):
    flags = ["--sizes=8,16", "--copy_mb=1", "--prices=1.8,7.2", "--json"]
    assert main(["bench", *MODEL, *QUICK, *flags]) == 0
    found = json.loads(capsys.readouterr().out)

    ops = {(row["op"], row["dtype"], row["size"]): row for row in found["ops"]}
    assert len(ops) == 2 * 4 * 2
    matmul, add = ops["matmul", "float16", 16], ops["add", "float64", 8]
    assert matmul["gflops"] * matmul["ms"] * 1e6 == pytest.approx(2 * 16**3)
    assert add["gb_per_second"] * add["ms"] * 1e6 == pytest.approx(3 * 64 * 8)
    (copy,) = found["copy"]
    assert copy["gb_per_second"] * copy["ms"] == pytest.approx(1)

    one, two = found["model"]
    assert (one["devices"], two["devices"]) == (["CPU:0"], ["CPU:0", "CPU:1"])
    assert (one["speedup"], two["speedup"]) == (1, pytest.approx(one["step_ms"] / two["step_ms"]))
    assert two["examples_per_second"] == pytest.approx(10 / two["step_ms"] * 1e3)
    assert two["epoch_cost"] == pytest.approx(101 / two["examples_per_second"] * 0.002)


def test_the_tables(capsys):
    flags = ["--sizes=8", "--dtypes=float32", "--copy_mb=1", "--devices=cpu:2", "--input=feed"]
    assert main(["bench", *MODEL, *QUICK, *flags]) == 0
    said = " ".join(capsys.readouterr().out.split())
    for words in ("CPU:2 matmul float32", "GFLOP/s", "CPU:0 CPU:0 1.0 MB", "CPU:2 feed off"):
        assert words in said
    assert "cost" not in said


def test_warm_up_is_left_out_and_queued_work_is_waited_for(monkeypatch):
    """A device that takes 5 s to start and 2 ms a repeat, and works only when it is waited for."""
    device = types.SimpleNamespace(now=0.0, queued=0.0, start_up=5.0)

    def work(repeats):
        device.queued += device.start_up + repeats * 0.002
        device.start_up = 0

    def wait():
        device.now, device.queued = device.now + device.queued, 0

    monkeypatch.setattr(timing, "time", types.SimpleNamespace(perf_counter=lambda: device.now))
    monkeypatch.setattr(tf.test.experimental, "sync_devices", wait)
    assert timing.seconds_each(work, 0.3) == pytest.approx(0.002)


@pytest.mark.parametrize(("skip", "skipped"), [(True, "too slow"), (False, None)])
def test_only_a_default_size_is_skipped_for_being_slow(monkeypatch, skip, skipped):
    monkeypatch.setattr(kernels, "seconds_each", lambda work, seconds: 0.2)
    rows = list(kernels.ops(["CPU:0"], [2, 4], ["float32"], 1, skip))
    assert [row.get("skipped") for row in rows] == [None, None, None, skipped]


@pytest.mark.parametrize(
    ("flags", "words"),
    [
        (["--suites=ops", "--model=mlp"], "--model would have no effect"),
        (["--suites=copy", "--sizes=4"], "--sizes would have no effect"),
        ([*MODEL, "--prices=1"], "CPU:0, CPU:0+CPU:1"),
        (["--suites=ops", "--devices=GPU:0"], "needs a GPU"),
        (["--devices=CPU:0+disk"], "is not a device"),
        (["--steps=5"], "would ignore --steps"),
    ],
)
def test_refusals(flags, words, capsys):
    assert main(["bench", *flags]) == 2
    assert words in capsys.readouterr().err
