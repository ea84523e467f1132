"""Real workers, on loopback."""

import contextlib
import os
import subprocess
import sys

import pytest

from tests.support import ROOT
from trainer.cluster import discovery, local


@contextlib.contextmanager
def workers(*argvs, count=None, module="trainer"):
    """A process for each command line, in a cluster of `count`, and the cluster's addresses."""
    addresses = local.free_addresses(count or len(argvs))
    environment = os.environ | {"PYTHONPATH": str(ROOT)}
    processes = [
        subprocess.Popen(
            [sys.executable, "-m", module, *argv],
            env=environment | {"TF_CONFIG": discovery.Cluster(addresses, index).tf_config()},
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
        )
        for index, argv in enumerate(argvs)
    ]
    try:
        yield processes, addresses
    finally:
        for process in processes:
            process.kill()
            process.wait()


def wait_for(process, text):
    """The next line of output that has this text."""
    seen = []
    for line in process.stdout:
        seen.append(line)
        if text in line:
            return line
    pytest.fail("".join(seen))
