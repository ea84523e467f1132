"""Kills a worker of `spmd` again and again, and compares the end with an unbroken run's.

    python -m benchmarks.mesh_kills

The two workers are hosts of their own: network namespaces that it makes, joined by one cable.
Every other kill falls into a save. It needs `unshare`, `nsenter` and `ip`.
"""

import argparse
import os
import random
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np

from benchmarks.racing import ROOT

_ADDRESSES = "10.1.0.1:7001", "10.1.0.2:7001"
_FLAGS = (
    *("--model=mlp", "--model_args=hidden=1024", "--dataset=fashion_sample", "--optimizer=adam"),
    *("--learning_rate=0.001", "--strategy=spmd", "--mesh=fsdp=2,model=2", "--input=feed"),
    *("--checkpoint_every=10", "--eval_every=0", "--worker_timeout=60"),
    f"--workers={','.join(_ADDRESSES)}",
)
_INSIDE = "MESH_KILLS_IN_NAMESPACE"


class Hosts:
    def __init__(self) -> None:
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
        self._other = subprocess.Popen(["unshare", "--net", "sh", "-c", "echo; cat"], **pipes)  # type: ignore[call-overload]
        self._other.stdout.readline()
        self._entries = list[str](), ["nsenter", f"--target={self._other.pid}", "--net"]
        cable = f"ip link add cable type veth peer name cable netns {self._other.pid}"
        subprocess.run(cable.split(), check=True)
        for entry, address in zip(self._entries, _ADDRESSES, strict=True):
            own = f"address add {address.partition(':')[0]}/24 dev cable"
            for line in ("link set lo up", own, "link set cable up"):
                subprocess.run([*entry, "ip", *line.split()], check=True)

    def start(self, run: Path, steps: int) -> list[subprocess.Popen[str]]:
        command = [sys.executable, "-m", "trainer", *_FLAGS, f"--run_dir={run}", f"--steps={steps}"]
        return [
            subprocess.Popen(
                [*entry, *command, f"--worker_index={index}"],
                cwd=ROOT,
                stdout=subprocess.PIPE,
                stderr=subprocess.STDOUT,
                text=True,
            )
            for index, entry in enumerate(self._entries)
        ]

    def finish(self, run: Path, steps: int) -> dict[str, np.ndarray]:
        for worker in self.start(run, steps):
            output = worker.communicate()[0]
            if worker.returncode:
                raise SystemExit(f"A worker exited with {worker.returncode}:\n{output}")
        with np.load(run / "weights.npz") as weights:
            return dict(weights)


def kill_once(hosts: Hosts, run: Path, steps: int, in_save: bool, draws: random.Random) -> bool:
    """After a new checkpoint. Gives whether the other worker ended, and named the lost one."""

    def saved() -> set[Path]:
        return set(run.glob("checkpoints/step_??????"))

    before, workers, lost = saved(), hosts.start(run, steps), draws.randrange(2)

    def wait_until(pattern: str) -> None:
        while not set(run.glob(pattern)) - before:
            if (code := workers[0].poll()) is not None:
                raise SystemExit(
                    f"The run ended early, with {code}:\n{workers[0].communicate()[0]}"
                )
            time.sleep(0.001)

    wait_until("checkpoints/step_??????")
    if in_save:
        wait_until("checkpoints/step_??????.partial/ckpt_*")
    time.sleep(draws.uniform(0, 0.005 if in_save else 0.3))
    workers[lost].kill()
    output = [worker.communicate()[0] for worker in workers][1 - lost]
    is_named = workers[1 - lost].returncode == 1 and f"no answer from worker {lost}" in output
    is_torn = any(run.glob("checkpoints/step_??????.partial"))
    print(
        f"Killed worker {lost}{' within a save' * is_torn}, after {max(saved()).name}.", flush=True
    )
    if not is_named:
        print(f"The other exited with {workers[1 - lost].returncode}:\n{output}")
    return is_named


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--kills", type=int, default=20)
    parser.add_argument("--seed", type=int, default=0)
    options = parser.parse_args()
    if _INSIDE not in os.environ:
        command = ["unshare", "--map-root-user", "--net", sys.executable, "-m", __spec__.name]
        return subprocess.run([*command, *sys.argv[1:]], env=os.environ | {_INSIDE: "1"}).returncode
    hosts, draws, steps = Hosts(), random.Random(options.seed), 30 * options.kills + 30
    with tempfile.TemporaryDirectory() as folder:
        wanted, run = hosts.finish(Path(folder, "whole"), steps), Path(folder, "broken")
        named = sum(kill_once(hosts, run, steps, n % 2 == 1, draws) for n in range(options.kills))
        found = hosts.finish(run, steps)
    distance = max(np.abs(found[path] - wanted[path]).max() for path in wanted)
    print(f"{named} of {options.kills} lost workers were named. The weights differ by {distance}.")
    return int(distance > 0 or named < options.kills)


if __name__ == "__main__":
    sys.exit(main())
