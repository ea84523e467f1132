"""The command gives CPU towers that fill the cores one thread an op, and a resume keeps its own."""

import json
import os
import subprocess
import sys

import pytest
import tensorflow as tf

from trainer import Config
from trainer.assembly import threads
from trainer.base import internals
from trainer.devices import layout
from trainer.devices import threads as counts


@pytest.fixture
def chosen(monkeypatch):
    """What `set_default` asks of a runtime that has not started, on a machine with four cores."""
    asked = []
    monkeypatch.delenv("TF_NUM_INTRAOP_THREADS", raising=False)
    monkeypatch.setattr(counts, "cores", lambda: 4)
    monkeypatch.setattr(internals, "runtime_started", lambda: False)
    monkeypatch.setattr(threads, "within_an_op", lambda: 0)
    monkeypatch.setattr(tf.config.threading, "set_intra_op_parallelism_threads", asked.append)

    def choose(towers, **flags):
        devices = [f"CPU:{index}" for index in range(towers)]
        config = Config(model="mlp", devices=devices, **flags)
        threads.set_default(config, layout.plan(config, []))
        return asked.pop() if asked else None

    return choose


def test_only_towers_that_fill_the_cores_get_one_thread(chosen):
    assert [chosen(towers) for towers in (1, 2, 3, 4, 6)] == [None, None, None, 1, 1]


@pytest.mark.parametrize(
    "flags",
    [{"intra_op_threads": 3}, {"inter_op_threads": 1}, {"reduce": "ordered"}, {"eager": True}],
)
def test_flags_that_speak_against_it_win(chosen, flags):
    assert chosen(4, **flags) is None


def test_the_environment_wins(chosen, monkeypatch):
    monkeypatch.setenv("TF_NUM_INTRAOP_THREADS", "3")
    assert chosen(4) is None


@pytest.mark.skipif(counts.cores() < 2, reason="one core leaves no choice")
@pytest.mark.slow
def test_a_run_records_its_threads_and_one_that_recorded_none_keeps_tensorflow_s(tmp_path):
    description = tmp_path / "run.json"

    def threads_of_start(step):
        flags = ["--model=mlp", "--dataset=fashion_sample", "--devices=CPU:0,CPU:1", "--xla=off"]
        flags += ["--steps=4", f"--stop_after={step}", f"--run_dir={tmp_path}"]
        cores = sorted(os.sched_getaffinity(0))
        on_two = {"preexec_fn": lambda: os.sched_setaffinity(0, cores[:2])} if cores[2:] else {}
        subprocess.run([sys.executable, "-m", "trainer", *flags], check=True, **on_two)
        return json.loads(description.read_text())["starts"][-1]["intra_op_threads"]

    assert [threads_of_start(1), threads_of_start(2)] == [1, 1]
    described = json.loads(description.read_text())
    for start in described["starts"]:
        del start["intra_op_threads"]
    description.write_text(json.dumps(described | {"format_version": 1}))
    assert threads_of_start(3) == 0


@pytest.mark.slow
def test_with_one_thread_an_op_every_device_gets_its_own():
    program = """
import psutil, tensorflow as tf, trainer
from trainer.devices import setup
setup.configure(trainer.Config(devices=["CPU:0", "CPU:29"], intra_op_threads=1, inter_op_threads=1))
before = psutil.Process().num_threads()
print(len(tf.config.list_logical_devices("CPU")), psutil.Process().num_threads() - before)
"""
    told = subprocess.run([sys.executable, "-c", program], check=True, stdout=subprocess.PIPE)
    devices, new_threads = map(int, told.stdout.split())
    assert new_threads >= devices == 30
