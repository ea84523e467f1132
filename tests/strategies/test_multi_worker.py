"""Real processes, on loopback."""

import json
import signal
import time

import psutil
import pytest

from tests.cluster.processes import wait_for, workers
from tests.spmd import models
from tests.support import as_argv, largest_difference, records, saved_weights, start, toy
from trainer import Config, train
from trainer.run_folder.checkpoints import Checkpoints

CLUSTER = "--strategy=multi_worker"
LONG = toy(
    "two_classes",
    "counted_batches",
    steps=10**6,
    xla="off",
    log_every=5,
    checkpoint_every=20,
    steps_per_loop=5,
)


@pytest.mark.slow
def test_two_workers_with_two_devices_give_the_weights_of_four_towers(tmp_path, fresh_processes):
    # The batch does not divide, the table's gradient is sparse, and each worker streams its rows.
    flags = toy(
        xla="off",
        clip_norm=0.5,
        optimizer="lazy_adam",
        learning_rate=0.003,
        log_every=2,
        eval_every=5,
        input="stream",
    )
    single = train(Config(**flags, towers=4, run_dir=tmp_path / "single"))
    train(Config(**flags, towers=4, run_dir=tmp_path / "cluster", stop_after=3))
    process = start(
        CLUSTER,
        "--local_workers=2",
        "--towers=2",
        "--trace_steps=5",
        f"--run_dir={tmp_path}/cluster",
        *as_argv(flags),
    )
    output = process.communicate(timeout=240)[0]
    assert process.returncode == 0 and output.count("result ") == 1, output
    assert (
        largest_difference(saved_weights(tmp_path / "cluster"), saved_weights(tmp_path / "single"))
        < 1e-5
    )
    summary = json.loads((tmp_path / "cluster" / "summary.json").read_text())
    assert (
        summary["eval"] == pytest.approx(single["eval"], abs=1e-5)
        and len(set(summary["devices"])) == 4
    )
    assert [record["step"] for record in records(tmp_path / "cluster")] == [2, 4, 5, 6, 8, 10]
    assert len(list((tmp_path / "cluster" / "timeline").rglob("step_000005.json"))) == 2
    # The five dense gradients travel as one, as do batch norm's statistics; metrics are float64.
    collectives = json.loads((tmp_path / "cluster" / "audit.json").read_text())["collectives"]
    sums = sorted(each["bytes"] for each in collectives if each["op"] == "CollectiveReduceV2")
    assert sums == [4 * 8, 2 * 8 * 4, (18 * 8 + 2 * 8 + 8 * 3 + 3) * 4]


@pytest.mark.parametrize("fault", [signal.SIGKILL, signal.SIGSTOP])
@pytest.mark.slow
def test_a_dead_or_frozen_worker_is_named_and_the_run_resumes_without_it(tmp_path, fault):
    argv = [CLUSTER, *as_argv(LONG), f"--run_dir={tmp_path}", "--worker_timeout=12"]
    with workers(argv, argv) as ((chief, other), addresses):
        wait_for(chief, " 45/")
        other.send_signal(fault)
        output = chief.communicate(timeout=120)[0]
    assert chief.returncode == 1 and "Traceback" not in output, output
    assert (
        "gave up while running step" in output
        and f"no answer from worker 1 ({addresses[1]})" in output
    )
    step = Checkpoints(tmp_path).steps()[-1]
    assert train(Config(**LONG, run_dir=tmp_path, stop_after=step + 5))["micro_batches"] == 2


@pytest.mark.slow
def test_the_chief_sends_large_values_from_the_disk_and_the_run_goes_on_exactly(tmp_path):
    flags = toy(data="plain_data", xla="off", ema=0.5, steps=4)
    flags |= {"model": f"{models.__file__}:wide"}
    train(Config(**flags, grad_accum=2, run_dir=tmp_path / "whole"))
    train(Config(**flags, grad_accum=2, run_dir=tmp_path / "run", stop_after=2))
    process = start(CLUSTER, "--local_workers=2", f"--run_dir={tmp_path}/run", *as_argv(flags))
    output = process.communicate(timeout=240)[0]
    assert process.returncode == 0, output
    found, wanted = (saved_weights(tmp_path / name) for name in ("run", "whole"))
    assert largest_difference(found, wanted) < 1e-5


@pytest.mark.slow
def test_a_missing_worker_is_named(tmp_path):
    argv = [CLUSTER, *as_argv(LONG), f"--run_dir={tmp_path}", "--worker_timeout=2"]
    with workers(argv, count=2) as ((chief,), addresses):
        output = chief.communicate(timeout=120)[0]
    assert (
        chief.returncode == 1
        and f"while starting: no answer from worker 1 ({addresses[1]})" in output
    ), output


@pytest.mark.slow
def test_workers_that_differ_are_all_refused(tmp_path):
    argv = [CLUSTER, *as_argv(toy()), f"--run_dir={tmp_path}/run"]
    with workers(argv, [*argv, "--seed=1", "--dataset_args=seed=1"]) as (processes, _):
        for process in processes:
            output = process.communicate(timeout=120)[0]
            assert process.returncode == 2, output
            assert "--seed: 0 on the chief, 1 on worker 1" in output and "other contents" in output
    assert not (tmp_path / "run").exists()


def test_a_killed_launcher_leaves_no_worker_behind(tmp_path, fresh_processes):
    launcher = start(CLUSTER, "--local_workers=2", *as_argv(LONG), f"--run_dir={tmp_path}")
    while len(children := psutil.Process(launcher.pid).children()) < 2 and launcher.poll() is None:
        time.sleep(0.05)
    launcher.kill()
    launcher.communicate(timeout=120)  # the pipe closes when the last process that holds it ends
    assert len(children) == 2
