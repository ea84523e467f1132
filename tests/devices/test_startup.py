import os
import subprocess
import sys

import pytest

from tests.support import ROOT

# A collective that nobody joins logs its cause from C++ as an error, as cuDNN does.
_SCRIPT = """
import contextlib, sys
from trainer.cli.main import main

assert main(["--model=mlp", "--dataset=fashion_sample", "--steps=2", "--towers=2"]) == 0
print("the run has ended", file=sys.stderr, flush=True)

import tensorflow as tf

with contextlib.suppress(tf.errors.DeadlineExceededError):
    tf.raw_ops.CollectiveReduceV2(
        input=[1.0], group_size=2, group_key=1, instance_key=1, ordering_token=[],
        merge_op="Add", final_op="Id", timeout_seconds=0.1,
    )
"""


@pytest.mark.slow
def test_a_clean_run_logs_nothing_and_tensorflow_s_errors_get_through(tmp_path):
    environment = os.environ | {"PYTHONPATH": str(ROOT)}
    environment.pop("TF_CPP_MIN_LOG_LEVEL", None)
    command = [sys.executable, "-c", _SCRIPT]
    done = subprocess.run(command, cwd=tmp_path, env=environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    during, _, after = done.stderr.partition("the run has ended\n")
    assert during == "" and "DEADLINE_EXCEEDED" in after
