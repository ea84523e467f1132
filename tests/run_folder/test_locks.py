"""On a file system without `flock`, a lock still keeps others out, and ends with its holder."""

import subprocess
import sys

import pytest

from trainer.base import locks
from trainer.base.errors import UsageError
from trainer.run_folder import folder

WITHOUT_FLOCK = """
import errno, fcntl
from trainer.base import locks

def flock(*_):
    raise OSError(errno.ENOSYS, "Function not implemented")
"""
HOLDER = f"""{WITHOUT_FLOCK}
import pathlib, socket, sys
from trainer.run_folder import folder

fcntl.flock, locks.LEASE_SECONDS, socket.gethostname = flock, 2.0, lambda: "another-node"
with folder.claimed(pathlib.Path(sys.argv[1])):
    print(flush=True)
    sys.stdin.read()
"""


def test_a_live_run_keeps_its_folder_and_a_killed_one_does_not(tmp_path, monkeypatch):
    exec(WITHOUT_FLOCK, names := {})
    monkeypatch.setattr("fcntl.flock", names["flock"])
    monkeypatch.setattr(locks, "LEASE_SECONDS", 2.0)
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen([sys.executable, "-c", HOLDER, tmp_path], **pipes) as holder:
        assert holder.stdout.readline()
        with pytest.raises(UsageError, match="Another run is using"), folder.claimed(tmp_path):
            pass
        holder.kill()
    assert list(tmp_path.glob(f"*{locks.LEASE}"))
    with folder.claimed(tmp_path) as description:
        assert description is None
