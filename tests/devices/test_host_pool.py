"""The command keeps freed tensors of a CPU run in a pool, and a caller's process is left alone."""

import os
import subprocess
import sys

import pytest

from trainer import Config
from trainer.base import internals
from trainer.devices import layout, setup

SWITCH = "TF_CPU_ALLOCATOR_USE_BFC"
PAGES = (64 << 20) // 4096
# Trains a step, and then prints the page faults of making and freeing a tensor of 64 MiB.
PROGRAM = """
import atexit, ctypes, resource, runpy
ctypes.CDLL(None).prctl(41, 1, 0, 0, 0)  # no huge pages, which would hide the faults

@atexit.register
def count_faults():
    import tensorflow as tf
    for _ in range(3):
        before = resource.getrusage(resource.RUSAGE_SELF).ru_minflt
        tf.fill([16 << 20], 1.0)
    print(resource.getrusage(resource.RUSAGE_SELF).ru_minflt - before)

runpy.run_module("trainer", run_name="__main__")
"""


@pytest.mark.parametrize(
    ("flags", "started", "is_pooled"),
    [
        ({}, False, True),
        ({}, True, False),
        ({"devices": ["GPU:0"]}, False, False),
        ({"strategy": "spmd"}, False, False),
    ],
)
def test_only_a_run_on_tensorflow_s_cpus_is_pooled(monkeypatch, flags, started, is_pooled):
    config = Config(model="mlp", **flags)
    planned = layout.plan(config, [16_000]) if "devices" in flags else setup.plan(config)
    monkeypatch.setattr(os, "environ", {})
    monkeypatch.setattr(internals, "runtime_started", lambda: started)
    setup.pool_host_memory(config, planned)
    assert (SWITCH in os.environ) == is_pooled


@pytest.mark.slow
def test_the_command_maps_a_large_tensor_once_unless_the_environment_says_no(tmp_path):
    def faults(name, **environment):
        flags = ["--model=mlp", "--dataset=fashion_sample", "--devices=CPU:0", "--steps=1"]
        told = subprocess.run(
            [sys.executable, "-c", PROGRAM, *flags, "--xla=off", f"--run_dir={tmp_path / name}"],
            env=os.environ | environment | {"TF_ENABLE_ONEDNN_OPTS": "0"},  # oneDNN has a pool
            check=True,
            stdout=subprocess.PIPE,
        )
        return int(told.stdout.split()[-1])

    assert faults("pooled") < PAGES / 20
    assert faults("plain", **{SWITCH: "false"}) > PAGES / 2
