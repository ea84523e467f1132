import contextlib
import errno
import json
import os
import queue
import re
import resource
import shlex
import shutil
import signal
import threading
import time

import numpy as np
import pytest
import tensorflow as tf
from trainer.input.loading import open_data

from benchmarks import soak
from tests import toys
from tests.support import as_argv, largest_difference, records, saved_weights, start, toy
from trainer import Config, Dataset, Generated, RunError, Task, UsageError, train
from trainer.assembly.experiment import Experiment
from trainer.assembly.runtime import open_runtime
from trainer.cli.main import main
from trainer.run_folder import folder
from trainer.run_folder.checkpoints import Checkpoints
from trainer.training import watchdog

FLAGS = toy("plain", "plain_data", steps=12, xla="off", checkpoint_every=3, log_every=2)


def contents(path):
    return {file: file.read_bytes() for file in path.rglob("*") if file.is_file()}


@pytest.fixture(scope="module")
def runs(tmp_path_factory):
    root = tmp_path_factory.mktemp("runs")
    train(Config(**FLAGS, run_dir=root / "whole"))
    train(Config(**FLAGS, run_dir=root / "stopped", stop_after=6))
    return root


@pytest.fixture
def stopped(runs, tmp_path):
    return shutil.copytree(runs / "stopped", tmp_path / "run")


def assert_ends_as_unbroken(run_dir, runs):
    train(Config(**FLAGS, run_dir=run_dir))
    assert largest_difference(saved_weights(run_dir), saved_weights(runs / "whole")) == 0
    assert [(r["step"], r["loss"]) for r in records(run_dir)] == [
        (r["step"], r["loss"]) for r in records(runs / "whole")
    ]


def damage(run_dir, step, how):
    files = {
        path.suffix[:5]: path for path in (run_dir / "checkpoints" / f"step_{step:06d}").iterdir()
    }
    data = files[".data"].read_bytes()
    if how == "flipped":
        files[".data"].write_bytes(data[:40] + bytes([data[40] ^ 1]) + data[41:])
    elif how == "truncated":
        files[".data"].write_bytes(data[: len(data) // 2])
    elif how == "garbage":
        files[".inde"].write_bytes(b"garbage")
    else:
        files[".inde"].unlink()


@pytest.mark.parametrize("how", ["flipped", "truncated", "garbage", "missing"])
def test_a_damaged_newest_checkpoint_gives_way_to_the_one_before(stopped, runs, capsys, how):
    damage(stopped, 6, how)
    with (stopped / "metrics.jsonl").open("a") as file:
        file.write('{"step": 8, "lo')
    assert_ends_as_unbroken(stopped, runs)
    assert re.search("step_000006 is damaged.*step 3", capsys.readouterr().err)


def test_with_all_checkpoints_damaged_or_gone_nothing_is_overwritten(stopped):
    damage(stopped, 3, "flipped"), damage(stopped, 6, "missing")
    before = contents(stopped)
    with pytest.raises(UsageError, match="No checkpoint can be read"):
        train(Config(**FLAGS, run_dir=stopped))
    assert contents(stopped) == before
    shutil.rmtree(stopped / "checkpoints")
    with pytest.raises(UsageError, match="has results but no checkpoint"):
        train(Config(**FLAGS, run_dir=stopped))


def test_a_disk_that_fills_in_a_save_leaves_earlier_checkpoints_whole(stopped, runs, monkeypatch):
    save, limits = Checkpoints.begin, resource.getrlimit(resource.RLIMIT_FSIZE)

    def on_a_full_disk(*arguments):
        resource.setrlimit(resource.RLIMIT_FSIZE, (100, limits[1]))  # TensorFlow's own writes fail
        try:
            return save(*arguments)
        finally:
            resource.setrlimit(resource.RLIMIT_FSIZE, limits)

    before = contents(stopped / "checkpoints")
    with (
        monkeypatch.context() as patch,
        pytest.raises(RunError, match=r"Cannot write .*step_000009.*step 6 is kept"),
    ):
        patch.setattr(Checkpoints, "begin", on_a_full_disk)
        train(Config(**FLAGS, run_dir=stopped))
    assert contents(stopped / "checkpoints") == before
    assert_ends_as_unbroken(stopped, runs)


def test_a_disk_that_is_full_at_the_start_changes_nothing(stopped, monkeypatch):
    def full(descriptor):
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    before = contents(stopped)
    monkeypatch.setattr(os, "fsync", full)
    with pytest.raises(RunError, match="No space left on device"):
        train(Config(**FLAGS, run_dir=stopped))
    assert contents(stopped) == before


def test_a_folder_that_is_not_ours_to_write_is_refused(stopped, tmp_path, monkeypatch):
    (tmp_path / "thesis").mkdir()
    (tmp_path / "thesis" / "summary.json").write_text("mine")
    for run_dir, message in [
        ("thesis", "not a run's"),
        ("thesis/summary.json", "is a file"),
        ("thesis/summary.json/run", "Cannot write"),
    ]:
        with pytest.raises(UsageError, match=message):
            train(Config(**FLAGS, run_dir=tmp_path / run_dir))
    assert contents(tmp_path / "thesis") == {tmp_path / "thesis" / "summary.json": b"mine"}
    with folder.claimed(stopped), pytest.raises(UsageError, match="Another run is using"):
        train(Config(**FLAGS, run_dir=stopped))
    monkeypatch.setattr(os, "access", lambda *_: False)  # root may write anywhere
    with pytest.raises(UsageError, match="read-only"):
        train(Config(**FLAGS, run_dir=stopped))


def test_a_refused_run_leaves_no_folder(in_tmp):
    assert main(as_argv(FLAGS | {"place": "nothing=CPU:1"})) == 2
    assert not list(in_tmp.glob("runs/*"))


@pytest.mark.parametrize("name", ["run.json", "summary.json"])
def test_a_newer_format_is_refused_by_name(stopped, capsys, name):
    (stopped / name).write_text(
        json.dumps(json.loads((stopped / name).read_text()) | {"format_version": 99})
    )
    for argv in (as_argv(FLAGS), ["eval"]):
        assert main([*argv, f"--run_dir={stopped}"]) == 2
        assert "format_version 99" in capsys.readouterr().err


@pytest.mark.parametrize("xla", ["off", "on"])
def test_a_non_finite_step_is_named_and_the_last_checkpoint_kept(tmp_path, xla):
    def batches(steps):
        for step, (inputs, labels) in zip(steps, toys.counted_batches(13, 0, steps), strict=True):
            yield inputs * (np.nan if step == 8 else 1), labels

    flags = toy("two_classes", xla=xla, checkpoint_every=5, steps_per_loop=5) | {
        "dataset": Dataset(Generated(batches))
    }
    with pytest.raises(
        RunError,
        match="Step 8: the loss is nan and the gradient of two/logits/kernel .*step 5 is kept",
    ):
        train(Config(**flags, run_dir=tmp_path))
    assert Checkpoints(tmp_path).steps() == [5]


def test_a_weight_that_overflows_is_not_saved(tmp_path):
    flags = {
        "model": lambda spec: toys.OutputIsLoss(toys.Weighted(name="w")),
        "dataset": {"x_train": np.full((2, 1), 1e10, "float32")},
    }
    with pytest.raises(RunError, match="Step 1: w/w is not finite"):
        train(
            Config(
                **flags,
                batch_size=2,
                steps=1,
                optimizer="sgd",
                learning_rate=1e30,
                xla="off",
                run_dir=tmp_path,
            )
        )
    assert Checkpoints(tmp_path).steps() == []


@pytest.mark.slow
def test_out_of_memory_names_the_device_and_a_grad_accum(tmp_path):
    class Greedy(Task):
        def augment(self, batch):
            petabytes = tf.fill([2**48 + batch.ids[0]], 1.0)
            return batch.inputs * petabytes[0]

    flags = FLAGS | {"model": lambda spec: Greedy(toys.plain(spec)), "devices": "CPU:2"}
    with pytest.raises(RunError, match=r"Out of memory on CPU:2 .*--grad_accum=2 .* from 13 to 7"):
        train(Config(**flags, run_dir=tmp_path))


def test_the_watchdog_says_where_a_step_stalls(tmp_path, capsys):
    told = []

    def stalling(inputs):
        deadline = time.monotonic() + 60
        while not any("running step 1" in text for text in told) and time.monotonic() < deadline:
            told.append(capsys.readouterr().err)
            time.sleep(0.05)
        return inputs

    class Stalls(Task):
        def augment(self, batch):
            return tf.ensure_shape(
                tf.numpy_function(stalling, [batch.inputs], tf.float32), batch.inputs.shape
            )

    train(
        Config(
            **FLAGS | {"model": lambda spec: Stalls(toys.plain(spec))},
            stall_seconds=3,
            run_dir=tmp_path,
        )
    )
    assert re.search("(?s)no progress for 3 s while running step 1.*in stalling", "".join(told))


def scripted(losses):
    """A model whose evaluations give these losses."""

    class Scripted(Task):
        def summarize(self, values, split):
            return {"loss": losses[min(self.step, len(losses) - 1)], "accuracy": self.step / 10}

        def on_record(self, record):
            self.step, record["note"] = record["step"], "seen"

    def model(spec):
        task = Scripted(toys.plain(spec))
        task.step = 0
        return task

    return FLAGS | {"model": model, "eval_every": 1, "log_every": 1, "checkpoint_every": 1}


def test_the_best_and_the_newest_are_kept_and_patience_runs_out(tmp_path):
    flags = scripted([5, 3, 4, 2, 2, 6, 7, 8, 0]) | {
        "patience": 4,
        "keep_checkpoints": 2,
        "target_accuracy": 0.2,
    }
    summary = train(Config(**flags, run_dir=tmp_path))
    assert (summary["status"], summary["step"]) == ("stopped_early", 8)
    assert summary["best"] == {"metric": "loss", "mode": "min", "value": 2, "step": 4}
    assert (
        Checkpoints(tmp_path).steps() == [4, 7, 8] and Checkpoints(tmp_path).open("best").step == 4
    )
    assert summary["target"]["step"] == 3 and summary["time_to_target"] == pytest.approx(
        records(tmp_path)[2]["train_seconds"], abs=1e-3
    )
    assert {record["note"] for record in records(tmp_path)} == {"seen"}
    assert train(Config(**flags, run_dir=tmp_path))["step"] == 8


def test_an_unknown_best_metric_is_refused_before_any_step(tmp_path):
    with pytest.raises(UsageError, match="Did you mean accuracy"):
        train(Config(**FLAGS, best_metric="acuracy", run_dir=tmp_path / "run"))
    assert not (tmp_path / "run").exists()


def test_ctrl_c_saves_even_while_waiting_for_a_batch(tmp_path):
    release = threading.Event()

    def batches(steps):
        yield from toys.counted_batches(13, 0, steps[:4])
        release.wait(60)

    class Interrupts(Task):
        def on_record(self, record):
            threading.Timer(0.2, os.kill, [os.getpid(), signal.SIGINT]).start()

    flags = toy(xla="off", log_every=4, steps_per_loop=4) | {
        "model": lambda spec: Interrupts(toys.two_classes(spec)),
        "dataset": Dataset(Generated(batches)),
    }
    with pytest.raises(KeyboardInterrupt):
        train(Config(**flags, run_dir=tmp_path))
    release.set()
    assert Checkpoints(tmp_path).steps() == [4]


@pytest.mark.parametrize("step", [6, 12])
def test_an_evaluation_that_a_signal_cut_is_done_on_resume(tmp_path, monkeypatch, step):
    flags = FLAGS | {"eval_every": 6, "eval_batch_size": 5, "best_metric": "loss"}
    whole = train(Config(**flags, run_dir=tmp_path / "whole"))
    evaluate = Experiment.evaluate

    def interrupted(experiment, on_batch):
        if experiment.step == step:
            signal.raise_signal(signal.SIGINT)
        return evaluate(experiment, on_batch)

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(Experiment, "evaluate", interrupted)
        train(Config(**flags, run_dir=tmp_path / "cut"))
    assert (
        records(tmp_path / "cut")[-1]["step"] == step
        and "eval" not in records(tmp_path / "cut")[-1]
    )
    train(Config(**flags, run_dir=tmp_path / "cut"))
    left, right = (
        [(r["step"], r["loss"], r.get("eval")) for r in records(tmp_path / name)]
        for name in ("cut", "whole")
    )
    assert (
        left == right and Checkpoints(tmp_path / "cut").open("best").step == whole["best"]["step"]
    )


@pytest.mark.slow
def test_sigterm_saves_and_prints_the_command_that_resumes(in_tmp):
    process = start(*as_argv(FLAGS | {"steps": 10**7, "checkpoint_every": 0}), cwd=in_tmp)
    lines = []
    for line in process.stdout:
        lines.append(line)
        if line.startswith("step ") and "/" in line:
            process.send_signal(signal.SIGTERM)
            break
    output = "".join(lines) + process.communicate(timeout=60)[0]
    assert process.returncode == 128 + signal.SIGTERM
    assert output.startswith("model ")  # and so has none of TensorFlow's start-up noise
    step, command = re.search(
        r"Saved step ([\d,]+)\. To resume: python -m trainer (.*)", output
    ).groups()
    later = int(step.replace(",", "")) + 3
    assert main([*shlex.split(command), f"--stop_after={later}"]) == 0
    (run_dir,) = (in_tmp / "runs").iterdir()
    assert Checkpoints(run_dir).steps() == [later - 3, later]


@pytest.mark.slow
def test_a_run_killed_at_random_ends_bit_for_bit(tmp_path):
    outcome = soak.soak(tmp_path, kills=4, seed=0)
    assert outcome.problems == [] and outcome.kills == 4 and outcome.inside_a_save >= 1


def test_a_long_stage_of_building_is_named_and_a_quick_one_is_not(monkeypatch):
    said = queue.Queue()
    monkeypatch.setattr(watchdog.console, "say", said.put)
    monkeypatch.setattr(watchdog, "_PATIENCE_SECONDS", 0.5)
    stages, (config, data) = [], open_data(Config(**toy(xla="off")))
    with open_runtime(config) as runtime:
        Experiment(runtime, data, on_stage=stages.append).close()
    with contextlib.closing(watchdog.Watchdog(600)) as watching:
        watching.building(stages[0])
        watching.building(stages[1])
        assert "tracing the model" in said.get(timeout=60)
    assert said.empty()
