"""Two real processes that are told what to do, line by line."""

import ast
import contextlib
import select
import socket

import pytest

from tests.cluster.processes import wait_for, workers
from tests.cluster.scripted_worker import TIMEOUT


@contextlib.contextmanager
def pair():
    """The second worker starts its server only when the chief is already waiting for it."""
    with workers([], [], module="tests.cluster.scripted_worker") as (processes, addresses):
        for process in processes:
            wait_for(process, "loaded")
        for process in processes:
            tell(process, "start")
            wait_for(process, "listening")
        yield processes, addresses


def tell(process, line):
    print(line, file=process.stdin, flush=True)


def ask(processes, chief_s, other_s=None):
    for process, line in zip(processes, (chief_s, other_s or chief_s), strict=True):
        tell(process, line)
    return [ast.literal_eval(wait_for(p, "answer").partition(" ")[2]) for p in processes]


def assert_chief_names_idle_peer(chief, addresses):
    chief.wait(timeout=120)
    output = chief.stdout.read()
    assert chief.returncode == 1 and "Traceback" not in output, output
    assert f"all answer, but worker 1 ({addresses[1]}) did not take part" in output


@pytest.mark.slow
def test_sizes_may_vary_threads_do_not_grow_and_a_peer_that_sends_no_message_is_named():
    with pair() as (both, addresses):
        assert ask(both, "exchange 0", "exchange 25") == [[0, 25]] * 2
        assert ask(both, "exchange 5000", "exchange 3") == [[5000, 3]] * 2
        for sizes in ("1001 0", "50 333", "0 200"):
            assert ask(both, f"pieces {sizes}") == [True, True]
        ids = [[0, 1, 100], [100, 101, 102], [], [*range(9), 100]]
        assert ask(both, "rows 2 0 0 9", "rows 1 3 0 1") == [[[each, each] for each in ids]] * 2

        ask(both, "steps 20")
        before = ask(both, "threads")
        assert ask(both, "steps 300") == [600, 600]
        for _ in range(50):
            ask(both, "exchange 1")
        after = ask(both, "threads")
        assert max(late - early for early, late in zip(before, after, strict=True)) < 20

        tell(both[0], "exchange 1")
        assert_chief_names_idle_peer(both[0], addresses)


@pytest.mark.slow
def test_workers_do_not_go_through_a_proxy(monkeypatch):
    with socket.create_server(("127.0.0.1", 0)) as proxy:
        for name in ("no_proxy", "no_grpc_proxy", "grpc_proxy"):
            monkeypatch.delenv(name, raising=False)
        monkeypatch.setenv("https_proxy", f"http://127.0.0.1:{proxy.getsockname()[1]}")
        with pair() as (both, _):
            assert ask(both, "exchange 1") == [[1, 1]] * 2
        assert not select.select([proxy], [], [], 0)[0]


@pytest.mark.slow
def test_shared_slowness_is_no_fault_but_a_peer_that_hangs_inside_a_step_is_named():
    longer = TIMEOUT + 3
    with pair() as (both, addresses):
        ask(both, f"sleep {longer}")  # as in a slow compilation
        # In one long call, the chief spends nearly all its time waiting in collectives.
        assert ask(both, f"steps {10 * longer}", f"steps {10 * longer} 0.1") == [20 * longer] * 2

        tell(both[0], "steps 1")
        tell(both[1], "steps 1 1000")
        assert_chief_names_idle_peer(both[0], addresses)
