"""What `--strategy=spmd` does on CPU devices: its weights, its shares, its speed and its resume."""

import argparse
import contextlib
import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
import psutil

from benchmarks.racing import ROOT, hardware, spread
from trainer import Config
from trainer.base import console
from trainer.devices.startup import load_tensorflow

load_tensorflow()

import keras  # noqa: E402

from benchmarks.peers import ours  # noqa: E402
from tests.spmd import models  # noqa: E402
from tests.support import as_argv, largest_difference, saved_weights, trained_weights  # noqa: E402
from trainer.assembly.experiment import open_experiment  # noqa: E402
from trainer.audit import on_mesh  # noqa: E402

_MESHES = "data=1", "data=4", "fsdp=4", "model=4", "data=2,fsdp=2,model=2"
_TABLES, _TABLE = 20, (64_000, 1000)  # 5.1 GB
_FILL = "MESH_BENCHMARK_FILL"


def weights() -> None:
    """The largest difference from TensorFlow's own kernels on one device, after ten steps."""
    print("model", *_MESHES, "two workers", sep="  ")
    for kind in models.KINDS:
        flags = kind() | {"steps": 10}
        wanted = trained_weights(**flags, xla="off")
        found = [trained_weights(**flags, strategy="spmd", mesh=mesh) for mesh in _MESHES]
        _on_two_workers(flags | {"strategy": "spmd", "mesh": _MESHES[-1], "run_dir": kind.__name__})
        found.append(saved_weights(kind.__name__))
        differences = (f"{largest_difference(each, wanted):.1e}" for each in found)
        print(kind.__name__, *differences, sep="  ", flush=True)


def shares() -> None:
    """What one of four devices has of the arithmetic and of the state of `gpt`."""
    flags: dict[str, Any] = {"model": "gpt", "dataset": models.gpt()["dataset"], "strategy": "spmd"}

    def of(mesh: str) -> np.ndarray:
        with open_experiment(Config(**flags, mesh=mesh, validation_split=0)) as experiment:
            found = on_mesh.entries(experiment)
        held = found["memory"]["devices"][0]["bytes_by_role"]
        return np.array([found["mesh"]["flops"], held["weights"] + held["optimizer"]])

    whole = of("data=1")
    for mesh in ("fsdp=4", "model=4", "fsdp=2,model=2", "fsdp=2,sequence=2", "data=4"):
        work, state = of(mesh) / whole
        print(f"{mesh}: {work:.3f} of the arithmetic, {state:.3f} of the state", flush=True)


def speed() -> None:
    """A step on one device, over that of `towers`, in interleaved rounds."""
    print(hardware())
    for model, steps in {"mlp": 4000, "gpt": 10, "cifar_cnn": 5}.items():
        runs = [ours.trainer(model), ours.trainer(model, strategy="spmd")]
        times = np.array([[_seconds(run, steps) for run in runs] for _ in range(13)])[2:]
        towers, mesh = times.T * 1e3 / steps
        print(f"{model}: towers {spread(towers)} ms, spmd over that {spread(mesh / towers)}")


def tables(spec: Any) -> keras.Model:
    """Each start fills them with another number, so that only a resume has the first."""
    fill, holder = keras.initializers.Constant(float(os.environ[_FILL])), keras.layers.Flatten()
    for number in range(_TABLES):
        holder.add_weight(_TABLE, fill, trainable=False, name=f"table{number}")
    logits = keras.layers.Dense(spec.num_classes, name="logits")
    return keras.Sequential([keras.Input(spec.input_shape), holder, logits], name="net")


def resume() -> None:
    """Two workers go on from a checkpoint of 5 GB."""
    for own in ({"strategy": "spmd", "mesh": "fsdp=2"}, {"strategy": "multi_worker"}):
        with tempfile.TemporaryDirectory(dir=".") as run:
            flags = {"model": f"{__file__}:tables", "dataset": "fashion_sample", "steps": 2} | own
            flags |= {"run_dir": run, "keep_checkpoints": 1, "eval_every": 0}
            for fill, stop in (("7", 1), ("0", 2)):
                os.environ[_FILL], started = fill, time.monotonic()
                peak = _on_two_workers(flags | {"stop_after": stop})
            size = sum(file.stat().st_size for file in Path(run).glob("checkpoints/*/*"))
            with np.load(Path(run, "weights.npz")) as saved:
                is_kept = all((saved[path] == 7).all() for path in saved if "table" in path)
            verdict = f"{console.size(size)} {'resumed' if is_kept else 'WAS LOST'}"
            cost = f"{time.monotonic() - started:.0f} s and {console.size(peak)} a worker"
            print(f"{own['strategy']}: {verdict}, in a run of {cost}", flush=True)


def _on_two_workers(flags: dict[str, Any]) -> int:
    """The most memory that either had."""
    command = [sys.executable, "-m", "trainer", *as_argv(flags), "--local_workers=2"]
    with tempfile.TemporaryFile("w+") as log:
        environment, peak = os.environ | {"PYTHONPATH": str(ROOT)}, 0
        launcher = psutil.Popen(command, env=environment, stdout=log, stderr=subprocess.STDOUT)
        while launcher.poll() is None:
            with contextlib.suppress(psutil.NoSuchProcess):
                peak = max([peak, *(each.memory_info().rss for each in launcher.children())])
            time.sleep(0.05)
        if launcher.returncode:
            log.seek(0)
            raise SystemExit(log.read())
    return peak


def _seconds(run: Any, steps: int) -> float:
    started = time.perf_counter()
    run(steps)
    return time.perf_counter() - started


@contextlib.contextmanager
def _in_scratch_folder() -> Iterator[None]:
    with tempfile.TemporaryDirectory() as folder, contextlib.chdir(folder):
        yield


if __name__ == "__main__":
    parts = {part.__name__: part for part in (weights, shares, speed, resume)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("part", choices=parts)
    with _in_scratch_folder():
        parts[parser.parse_args().part]()
