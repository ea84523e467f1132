"""Starts `python -m trainer` by forking a process that has imported TensorFlow already.

That import takes longer than most tests. `install` puts `Popen` below in the place of subprocess's,
here and in the forked processes, so the workers that the product starts come the same way. A forked
process has its own arguments, environment, folder, streams, pid and exit code, and a TensorFlow
whose runtime has not started. Every other command starts as usual.
"""

import atexit
import contextlib
import importlib
import json
import os
import runpy
import select
import signal
import socket
import subprocess
import sys
import tempfile
import threading
from pathlib import Path

from trainer.devices.startup import no_stderr

_ROOT = Path(__file__).resolve().parent.parent
_MODULES = ("trainer", "own_loop", "tests.cluster.scripted_worker", "tests.in_place.beside_keras")
_MODULES += ("tests.conformance.jax_layers",)
# These variables are read as the libraries load, so each setting of them has a server of its own.
_READ_EARLY = ("TF_CPP", "TF_ENABLE", "ONEDNN", "DNNL", "OMP", "KERAS", "LD_", "LC_", "LANG")
_READ_EARLY += ("PYTHONIO", "PYTHONUTF8", "PYTHONHASH")
_LONGEST_REQUEST = 1 << 20

FreshPopen = subprocess.Popen
_servers = {}  # each one's address, by its variables
_kept = []


def install():
    subprocess.Popen = Popen


class Popen(FreshPopen):
    _link = None  # on which the server sends the pid, and then the exit code

    def __init__(self, args, *more, **options):
        is_ours = isinstance(args, list | tuple) and list(args[:2]) == [sys.executable, "-m"]
        is_plain = options.keys() <= {"cwd", "env", "stdin", "stdout", "stderr", "text"}
        self._request = None
        if is_ours and args[2] in _MODULES and is_plain and not more:
            environment = {k: str(v) for k, v in (options.get("env") or os.environ).items()}
            folder = os.path.abspath(options.get("cwd") or ".")
            self._request = {"argv": list(map(str, args[2:])), "env": environment, "cwd": folder}
        super().__init__(args, *more, **options)

    def _execute_child(self, *arguments):
        if not self._request:
            return super()._execute_child(*arguments)
        pipes = arguments[10:16]  # the two ends of each of the three streams, or -1
        own = pipes[0], pipes[3], pipes[5]
        self._link = socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET)
        self._link.connect(_server_for(self._request["env"]))
        streams = [given if given != -1 else usual for usual, given in enumerate(own)]
        socket.send_fds(self._link, [json.dumps(self._request).encode()], streams)
        self.pid = int(self._link.recv(32))
        return self._close_pipe_fds(*pipes)

    def poll(self):
        return self._ended(0) if self._link else super().poll()

    def wait(self, timeout=None):
        if not self._link:
            return super().wait(timeout)
        if self._ended(timeout) is None:
            raise subprocess.TimeoutExpired(self.args, timeout)
        return self.returncode

    def _ended(self, timeout):
        if self.returncode is None:
            waiting = select.poll()
            waiting.register(self._link, select.POLLIN)
            if waiting.poll(None if timeout is None else max(timeout, 0) * 1000):
                self.returncode = int(self._link.recv(32))
                self._link.close()
        return self.returncode


def _settings(environment):
    return tuple(sorted(each for each in environment.items() if each[0].startswith(_READ_EARLY)))


def _server_for(environment):
    if (key := _settings(environment)) not in _servers:
        folder = tempfile.TemporaryDirectory()  # which only this user can enter
        listener = socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET)
        listener.bind(address := f"{folder.name}/server")
        listener.listen()
        with listener:
            server = FreshPopen(
                [sys.executable, "-m", __name__, str(listener.fileno())],
                cwd=_ROOT,
                env={k: v for k, v in environment.items() if not k.startswith("SIMULATED_GPU")}
                | {"PYTHONPATH": str(_ROOT)},
                stdin=subprocess.PIPE,  # it ends when that closes, as this process ends
                stdout=subprocess.DEVNULL,
                stderr=subprocess.DEVNULL,
                pass_fds=[listener.fileno()],
            )
        _servers[key] = address
        _kept.append((folder, server))
    return _servers[key]


def _serve(listener):
    """Returns only in a forked process, with its request."""
    signal.signal(signal.SIGCHLD, signal.SIG_IGN)
    while listener in select.select([listener, sys.stdin], [], [])[0]:
        link = listener.accept()[0]
        if os.fork():
            link.close()
            continue
        signal.signal(signal.SIGCHLD, signal.SIG_DFL)
        listener.close()
        request, streams, *_ = socket.recv_fds(link, _LONGEST_REQUEST, 3)
        if not (pid := os.fork()):
            link.close()
            for number, stream in enumerate(streams):
                os.dup2(stream, number)
                os.close(stream)
            return json.loads(request)
        try:
            for stream in streams:
                os.close(stream)
            link.send(b"%d" % pid)
            link.send(b"%d" % os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1]))
        finally:
            os._exit(0)
    os._exit(0)


def main():
    listener = socket.socket(fileno=int(sys.argv[1]))
    _servers[_settings(os.environ)] = listener.getsockname()
    import numpy as np
    import tensorflow as tf

    importlib.import_module("trainer.training.session")
    tf.get_logger().setLevel("ERROR")
    importlib.import_module("tests.shortcuts").take()
    request = _serve(listener)

    os.environ.clear()
    os.environ.update(request["env"])
    os.chdir(request["cwd"])
    paths = filter(None, os.environ.get("PYTHONPATH", "").split(os.pathsep))
    sys.path[:2] = [request["cwd"], *paths]
    sys.argv = request["argv"]
    np.random.seed()
    install()
    if "SIMULATED_GPUS" in os.environ:
        importlib.import_module("tests.simulated_gpu.runtime").install()
    with no_stderr():
        tf.config.list_physical_devices()
    try:
        runpy.run_module(sys.argv[0], run_name="__main__", alter_sys=True)
    except SystemExit as end:
        if not isinstance(end.code, int):
            raise
        _exit(end.code)
    _exit(0)


def _exit(code):
    """As Python does, but for freeing every module, which would copy all the server's pages."""
    threading._shutdown()
    atexit._run_exitfuncs()
    for stream in (sys.stdout, sys.stderr):
        with contextlib.suppress(OSError, ValueError):  # its reader has gone, or it is closed
            stream.flush()
    os._exit(code)


if __name__ == "__main__":
    importlib.import_module("tests.fork_server").main()
