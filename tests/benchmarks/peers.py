"""Runs code in the Python that may have PyTorch too."""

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
        assert module != "jax", "JAX is missing, in TRAINER_PEERS_PYTHON if that is set"
        pytest.skip(f"needs {module}: install it, or set TRAINER_PEERS_PYTHON to a Python with it")
