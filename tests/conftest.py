"""One process serves most tests: it has nine logical CPUs, and no way to the network."""

import os
import subprocess
import sys
from pathlib import Path

import filelock
import pytest

os.environ |= {"TRAINER_OFFLINE": "1", "NO_GCE_CHECK": "true", "JAX_PLATFORMS": "cpu"}
# Half of a small test's time would go to optimising its graph and machine code. The tests marked
# `stock_xla` depend on how that rounds, and run with this variable set.
STOCK_XLA = bool(os.environ.get("TRAINER_TEST_STOCK_XLA"))
if not STOCK_XLA:
    os.environ["XLA_FLAGS"] = (
        "--xla_backend_optimization_level=0 "
        "--xla_backend_extra_options=xla_cpu_disable_new_fusion_emitters"
    )

from trainer.base import garbage  # noqa: E402
from trainer.devices.startup import load_tensorflow  # noqa: E402

load_tensorflow()

import tensorflow as tf  # noqa: E402

from tests import fork_server, shortcuts  # noqa: E402
from tests.simulated_gpu import launch  # noqa: E402
from tests.support import ROOT, SHARED_DATA  # noqa: E402

if not STOCK_XLA:
    shortcuts.run_eager_ops_directly()
    shortcuts.optimize_graphs_once()
tf.config.set_logical_device_configuration(
    tf.config.list_physical_devices("CPU")[0], [tf.config.LogicalDeviceConfiguration()] * 9
)
REAL_GPUS = tf.config.list_physical_devices("GPU")
tf.config.set_visible_devices([], "GPU")  # the tests marked `gpu` start processes of their own
fork_server.install()
pytest.Function.runtest = garbage.kept_cheap(pytest.Function.runtest)
pytest_plugins = ["tests.durations"]


def pytest_addoption(parser):
    parser.addoption("--real-gpus", action="store_true", help="fail if TensorFlow sees no card")


def pytest_configure(config):
    if config.getoption("--real-gpus") and not REAL_GPUS:
        raise pytest.UsageError(
            "The driver lists a card, and TensorFlow sees none, so only simulated ones would be "
            "tested. `python -m trainer devices` says why."
        )


def pytest_terminal_summary(terminalreporter):
    passed = terminalreporter.stats.get("passed", ())
    if any(report.nodeid.startswith("tests/gpu/") for report in passed):
        cards = (
            f"{len(REAL_GPUS)} real GPUs" if REAL_GPUS else "SIMULATED GPUs, as there is no card"
        )
        terminalreporter.line(f"The GPU tests ran on {cards}.")


def pytest_collection_finish():
    shortcuts.take()


def pytest_collection_modifyitems(items):
    for item in items:
        if item.get_closest_marker("stock_xla") and not STOCK_XLA:
            item.add_marker(pytest.mark.skip(reason="needs TRAINER_TEST_STOCK_XLA=1"))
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
def cifar10(shared_data) -> Path:
    """A --data_dir with all of CIFAR-10. It is kept in build/, for all of pytest's processes."""
    folder, partial = ROOT / "build" / "cifar10", ROOT / "build" / "cifar10.partial"
    partial.parent.mkdir(exist_ok=True)
    with filelock.FileLock(folder.with_suffix(".lock")):
        if not folder.exists():
            unpack = [sys.executable, shared_data / "unpack_cifar10.py", partial]
            subprocess.run(unpack, check=True, capture_output=True)
            partial.rename(folder)
    return folder


@pytest.fixture(scope="session")
def _built_gpu_compiler():
    """It is kept in build/, for all of pytest's processes and for later runs."""
    from trainer.audit.compiler import toolchain

    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("TRAINER_CACHE", str(ROOT / "build" / "cache"))
        toolchain.executable()


@pytest.fixture
def gpu_compiler(_built_gpu_compiler, monkeypatch):
    """For a test that compiles for a card, which XLA then does as it does for users."""
    monkeypatch.delenv("XLA_FLAGS", raising=False)


@pytest.fixture
def fresh_processes(monkeypatch):
    """Processes start as a user's do, each with its own imports and its own seed of `hash`."""
    monkeypatch.setattr(subprocess, "Popen", fork_server.FreshPopen)


@pytest.fixture
def in_tmp(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    return tmp_path
