"""Stands between a sweep and one run, so that the run never outlives the sweep.

Usage: python supervisor.py GRACE_SECONDS CORES COMMAND...

It leads a process group that holds the run and all that the run starts. Its standard input is a
pipe from the sweep, which closes when the sweep asks for a stop or dies in any way, SIGKILL
included. The run then gets SIGTERM, and some time to save before the whole group is killed.
"""

import contextlib
import os
import select
import signal
import subprocess
import sys


def supervise(grace: float, cores: list[int], command: list[str]) -> int:
    if cores:
        os.sched_setaffinity(0, cores)
    run = subprocess.Popen(command, stdin=subprocess.DEVNULL)
    signal.signal(signal.SIGTERM, lambda *_: run.terminate())
    while run.poll() is None:
        if select.select([sys.stdin], [], [], 0.05)[0]:
            run.terminate()
            with contextlib.suppress(subprocess.TimeoutExpired):
                run.wait(grace)
            os.killpg(os.getpid(), signal.SIGKILL)
    return run.returncode if run.returncode >= 0 else 128 - run.returncode


if __name__ == "__main__":
    sys.exit(supervise(float(sys.argv[1]), [int(n) for n in sys.argv[2].split()], sys.argv[3:]))
