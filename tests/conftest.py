"""One process serves most tests: it has nine logical CPUs, and no way to the network."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

os.environ |= {"TRAINER_OFFLINE": "1", "NO_GCE_CHECK": "true"}

from trainer.devices.startup import load_tensorflow

load_tensorflow()

import tensorflow as tf  # noqa: E402

from tests.simulated_gpu import launch  # noqa: E402
from tests.support import SHARED_DATA  # noqa: E402

tf.config.set_logical_device_configuration(
    tf.config.list_physical_devices("CPU")[0], [tf.config.LogicalDeviceConfiguration()] * 9
)
REAL_GPUS = tf.config.list_physical_devices("GPU")
tf.config.set_visible_devices([], "GPU")  # the tests marked `gpu` start processes of their own


def pytest_collection_modifyitems(items):
    for item in [] if REAL_GPUS else items:
        if item.get_closest_marker("hardware"):
            item.add_marker(pytest.mark.skip(reason="needs a real GPU"))
        elif item.get_closest_marker("gpu") and (reason := launch.why_unavailable()):
            item.add_marker(pytest.mark.skip(reason=f"there is no GPU, and {reason}"))


@pytest.fixture(scope="session", autouse=True)
def _own_cache(tmp_path_factory):
    os.environ["TRAINER_CACHE"] = str(tmp_path_factory.mktemp("cache"))


@pytest.fixture(scope="session")
def shared_data() -> Path:
    if not SHARED_DATA.is_dir():
        pytest.skip(f"needs the real data in {SHARED_DATA}")
    return SHARED_DATA


@pytest.fixture(scope="session")
def cifar10(shared_data, tmp_path_factory) -> Path:
    """A --data_dir with all of CIFAR-10."""
    folder = tmp_path_factory.mktemp("cifar10")
    unpack = [sys.executable, shared_data / "unpack_cifar10.py", folder]
    subprocess.run(unpack, check=True, capture_output=True)
    return folder


@pytest.fixture
def in_tmp(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    return tmp_path
