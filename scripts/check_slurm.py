"""Tries examples/slurm.sh, and the tasks' addresses and cards, under a real Slurm. Needs root."""

import json
import os
import re
import shutil
import sys
import tempfile
from pathlib import Path
from unittest import mock

from scripts import local_slurm
from scripts.local_slurm import CARDS, NODES, SlurmError, command, wait_until
from trainer import Config
from trainer.cluster import discovery
from trainer.devices import layout
from trainer.devices.startup import load_tensorflow

ROOT = Path(__file__).resolve().parent.parent
_PACKAGES = {
    "slurmctld": "slurmctld",
    "slurmd": "slurmd",
    "sbatch": "slurm-client",
    "munged": "munge",
    "ip": "iproute2",
}
_FLAGS = "--model=mlp\n--dataset=fashion_sample\n--xla=off\n--steps=1000000\n--log_every=10\n"


def check_tasks(folder: Path, *options: str) -> None:
    """Each task of an `srun` step has an address on its own node, and cards of its own."""
    step = ["srun", "--nodes=2", "--ntasks-per-node=2", f"--output={folder}/task%t", *options]
    command(*step, "sh", "-c", "env | grep -E '^(SLURM|CUDA_VISIBLE)'")
    config, ranks, taken = Config(strategy="multi_worker"), [], []
    for output in folder.glob("task?"):
        environment = dict(line.split("=", 1) for line in output.read_text().splitlines())
        node, visible = environment["SLURMD_NODENAME"], environment["CUDA_VISIBLE_DEVICES"]
        cards = visible.split(",")
        with mock.patch.dict(os.environ, environment):
            cluster = discovery.find(config)
            own = layout.share(config, len(cards), *discovery.card_sharers(config, len(cards)))
        _expect(cluster.addresses[cluster.own].partition(":")[0], node, "a task's host")
        ranks.append(cluster.own)
        taken += [(node, int(cards[index])) for index in own]
    _expect(sorted(ranks), [0, 1, 2, 3], "the workers' numbers")
    _expect(sorted(taken), sorted((n, c) for n in NODES for c in range(CARDS)), "the cards taken")
    print(f"srun {' '.join(options)}: each task has its own address and cards.", flush=True)


def check_example(folder: Path) -> None:
    """The job meets its time limit, saves, is requeued, resumes and ends."""
    flags = folder / "flags.cfg"
    flags.write_text(_FLAGS)
    submit = ["sbatch", "--parsable", "--time=60", "--cpus-per-task=2", f"--chdir={folder}"]
    job = command(*submit, str(ROOT / "examples" / "slurm.sh"), f"--config={flags}")
    run, log = folder / "runs" / f"slurm_{job}", folder / f"slurm-{job}.out"

    def field(name: str) -> str:
        return re.findall(rf"\b{name}=(\S*)", command("scontrol", "show", "job", job))[0]

    def ended() -> bool:
        return field("JobState") in ("COMPLETED", "FAILED", "TIMEOUT", "CANCELLED")

    wait_until(lambda: ended() or (log.exists() and "\nstep " in log.read_text()), "a first step")
    _expect(field("JobState"), "RUNNING", "the job's state")
    # The limit is now within the script's two minutes of warning, so Slurm sends the signal.
    command("scontrol", "update", f"JobId={job}", "EndTime=now+110")
    wait_until(lambda: ended() or field("JobState") == "PENDING", "the job to be requeued")
    _expect(field("Restarts"), "1", "the number of requeues")
    first = json.loads((run / "summary.json").read_text())
    _expect(first["status"], "interrupted", "the first turn's status")

    saved = first["step"]
    flags.write_text(f"{_FLAGS}--stop_after={saved + 20}\n")
    command("scontrol", "update", f"JobId={job}", "TimeLimit=60")
    wait_until(ended, "the second turn to end")
    _expect((field("JobState"), field("Restarts")), ("COMPLETED", "1"), "the job's end")
    second = json.loads((run / "summary.json").read_text())
    _expect((second["step"], len(second["devices"])), (saved + 20, 8), "the step and the replicas")
    after = log.read_text().partition("Saved step")[2]
    logged = [int(step.replace(",", "")) for step in re.findall(r"\nstep +([\d,]+)/", after)]
    _expect(min(logged, default=0) > saved, True, "whether the second turn went on from the first")
    print(f"examples/slurm.sh saved step {saved} at its limit, was requeued, and resumed.")


def _expect(found: object, wanted: object, what: str) -> None:
    if found != wanted:
        raise SlurmError(f"Expected {wanted} for {what}, and found {found}.")


def main() -> int:
    missing = [package for program, package in _PACKAGES.items() if not shutil.which(program)]
    if missing or os.geteuid():
        print(f"Run this as root, after: apt-get install {' '.join(_PACKAGES.values())}")
        return 2
    local_slurm.isolate()
    os.environ |= {
        "PATH": os.pathsep.join([str(Path(sys.executable).parent), os.environ["PATH"]]),
        "PYTHONPATH": str(ROOT),
        "TRAINER_OFFLINE": "1",
        "NO_GCE_CHECK": "true",
    }
    load_tensorflow()
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        try:
            with local_slurm.running(folder):
                check_tasks(folder, "--gpus-per-node=4")
                check_tasks(folder, "--gpus-per-node=4", "--distribution=cyclic")
                check_tasks(folder, "--gpus-per-task=2")
                check_example(folder)
        except SlurmError as error:
            for log in [folder / "daemons.log", *folder.glob("slurm-*.out")]:
                print(f"--- {log.name}\n{log.read_text()[-4000:]}")
            print(f"error: {error}")
            return 1
    return 0


if __name__ == "__main__":
    sys.exit(main())
