"""A real Slurm of two nodes on loopback, whose configuration and state are in one folder.

It needs root, and Debian's slurmctld, slurmd, slurm-client, munge and iproute2. The nodes are named
by their addresses, which need no resolving, and which sort one way as text and another as numbers.
"""

import contextlib
import os
import socket
import subprocess
import sys
import time
from collections.abc import Callable, Iterator
from pathlib import Path

from trainer.cluster import local

NODES = ("127.0.0.9", "127.0.0.10")
CARDS = 4  # on each node. Slurm hands out any device file as a GPU.

_ISOLATED = "TRAINER_SLURM_ISOLATED"
_CONFIGURATION = """
ClusterName=check
SlurmctldHost=localhost
SlurmctldPort={ports[0]}
SlurmUser=root
AuthInfo=socket={folder}/munge.socket,cred_expire=10
StateSaveLocation={folder}/state
SlurmdSpoolDir={folder}/spool_%n
SlurmctldPidFile={folder}/slurmctld.pid
SlurmdPidFile={folder}/slurmd_%n.pid
ProctrackType=proctrack/linuxproc
TaskPlugin=task/none
MpiDefault=none
MailProg=/bin/true
SelectType=select/cons_tres
SelectTypeParameters=CR_CPU
SlurmdParameters=config_overrides
GresTypes=gpu
NodeName={nodes[0]} Port={ports[1]} CPUs=4 Gres=gpu:{cards}
NodeName={nodes[1]} Port={ports[2]} CPUs=4 Gres=gpu:{cards}
PartitionName=all Nodes=ALL Default=YES State=UP
"""


class SlurmError(Exception):
    """Slurm did not do what was expected of it."""


def command(*words: str) -> str:
    done = subprocess.run(words, capture_output=True, text=True, timeout=120)
    if done.returncode:
        raise SlurmError(f"{' '.join(words)} exited with {done.returncode}: {done.stderr}")
    return done.stdout.strip()


def wait_until(condition: Callable[[], object], what: str, seconds: float = 300) -> None:
    deadline = time.monotonic() + seconds
    while not condition():
        if time.monotonic() > deadline:
            raise SlurmError(f"Waited {seconds:g} s in vain for {what}.")
        time.sleep(0.5)


def isolate() -> None:
    """Runs this program again in a network of loopback alone, as srun listens on all interfaces."""
    if _ISOLATED not in os.environ:
        os.environ[_ISOLATED] = "1"
        os.execvp("unshare", ["unshare", "--net", "--uts", sys.executable, *sys.orig_argv[1:]])
    socket.sethostname("localhost")
    command("ip", "link", "set", "lo", "up")
    for node in NODES:  # with 127.0.0.1 as its only address, Slurm resolves nothing
        command("ip", "address", "add", f"{node}/8", "dev", "lo")


@contextlib.contextmanager
def running(folder: Path) -> Iterator[None]:
    """Inside, Slurm's commands go to this cluster. Its daemons log to `folder`/daemons.log."""
    os.environ["SLURM_CONF"] = str(_configure(folder))
    munge = [f"--{name}-file={folder}/munge.{name}" for name in ("key", "pid", "seed")]
    with contextlib.ExitStack() as stack:
        log = stack.enter_context((folder / "daemons.log").open("w"))

        def start(*words: str) -> None:
            daemon = subprocess.Popen(words, stdout=log, stderr=log, start_new_session=True)
            stack.callback(daemon.wait)
            stack.callback(daemon.terminate)

        start("munged", "--foreground", "--force", f"--socket={folder}/munge.socket", *munge)
        wait_until((folder / "munge.socket").exists, "munged", 30)
        start("slurmctld", "-D")
        for node in NODES:
            start("slurmd", "-D", "-N", node)
        wait_until(lambda: command("sinfo", "-hN", "-o%t").split() == ["idle"] * 2, "the nodes", 60)
        try:
            yield
        finally:
            command("scancel", "--user=root")
            wait_until(lambda: not command("squeue", "-h"), "the jobs to end", 90)


def _configure(folder: Path) -> Path:
    ports = [address.partition(":")[2] for address in local.free_addresses(3)]
    text = _CONFIGURATION.format(folder=folder, ports=ports, nodes=NODES, cards=CARDS)
    (folder / "slurm.conf").write_text(text)
    for card in range(CARDS):
        (folder / f"card{card}").symlink_to("/dev/null")
    (folder / "gres.conf").write_text(f"Name=gpu File={folder}/card[0-{CARDS - 1}]\n")
    (folder / "munge.key").touch(0o600)
    (folder / "munge.key").write_bytes(os.urandom(128))
    return folder / "slurm.conf"
