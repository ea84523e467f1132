"""Runs code in the Python that has JAX, and perhaps PyTorch."""

import functools
import os
import subprocess
import sys

import pytest

from tests.support import ROOT

PEERS_PYTHON = os.environ.get("TRAINER_PEERS_PYTHON")


def run_in_peers(code, *argv):
    command = [PEERS_PYTHON or sys.executable, "-c", code, *argv]
    return subprocess.run(command, cwd=ROOT, capture_output=True, text=True, timeout=600)


@functools.cache
def _peers_have(module):
    probe = f"import importlib.util as u; raise SystemExit(not u.find_spec({module!r}))"
    return run_in_peers(probe).returncode == 0


def skip_without(module):
    if not _peers_have(module):
        assert module != "jax" or not PEERS_PYTHON, "TRAINER_PEERS_PYTHON names one without JAX"
        pytest.skip(f"needs {module}: install it, or set TRAINER_PEERS_PYTHON to a Python with it")
