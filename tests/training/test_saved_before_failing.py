"""An error in the user's code is found before the first step, or else costs no step."""

import concurrent.futures
import random
import threading
from pathlib import Path

import keras
import numpy as np
import pytest

from tests import toys
from tests.cluster.processes import workers
from tests.support import as_argv, largest_difference, records, saved_weights, toy
from tests.training import controlled, failing
from trainer import Config, Dataset, Generated, RunError, Task, UsageError, train
from trainer.run_folder.checkpoints import Checkpoints
from trainer.training import failures, rehearsal

FLAGS = toy("plain", "plain_data", steps=12, xla="off", checkpoint_every=0, log_every=3)
pytestmark = pytest.mark.usefixtures("in_tmp")


def with_task(kind, **flags):
    return FLAGS | {"model": lambda spec: kind(toys.plain(spec))} | flags


def assert_same_run(left, right):
    assert largest_difference(saved_weights(left), saved_weights(right)) == 0
    first, second = (
        [(r["step"], r["loss"], r.get("eval")) for r in records(n)] for n in (left, right)
    )
    assert first == second


def test_a_typo_in_summarize_is_found_before_any_step():
    class Typo(Task):
        def summarize(self, values, split):
            return {"accuracy": values["acuracy"].mean()}

    with pytest.raises(KeyError, match="acuracy"):
        train(Config(**with_task(Typo, eval_every=0, run_dir="run")))
    assert not Path("run").exists()


@pytest.mark.slow
def test_a_mistake_that_only_evaluation_traces_is_found_before_any_step():
    class Branches(Task):
        def metrics(self, batch, outputs):
            return {} if batch.training else {"top": keras.ops.max(outputs, axis=5)}

    with pytest.raises(ValueError, match="dimension"):
        train(Config(**with_task(Branches, run_dir="run")))
    assert not Path("run").exists()


def test_a_hook_with_the_wrong_arguments_is_refused():
    class Short(keras.callbacks.Callback):
        def on_epoch_end(self, epoch):
            pass

    with pytest.raises(UsageError, match=r"Short.on_epoch_end is called with \(epoch, logs\)"):
        train(Config(**FLAGS, run_dir="run"), callbacks=[Short()])


def test_trying_summarize_changes_nothing(monkeypatch):
    seen = []

    class Keeps(Task):
        calls = 0

        def initialize(self, train):
            self.history, self.total = {"sizes": []}, np.zeros(1)

        def summarize(self, values, split):
            self.calls += 1
            self.total += np.random.random() + random.random()
            self.history["sizes"].append(len(values["loss"]))
            seen.append(split)
            bias = self.model.get_layer("logits").bias
            bias.assign(bias + np.float32([1, 0, 0]))
            state = self.calls + self.total[0] + sum(self.history["sizes"]) + len(seen)
            return {"loss": values["loss"].mean(), "state": state}

    flags = with_task(Keeps, eval_every=6, dataset_args={"test_rows": 300})
    train(Config(**flags, run_dir="tried"))
    seen.clear()
    monkeypatch.setattr(rehearsal, "try_evaluation", lambda experiment: None)
    train(Config(**flags, run_dir="plain"))
    assert_same_run("tried", "plain")


@pytest.mark.slow
def test_a_summarize_that_needs_trained_weights_or_the_whole_split_is_not_refused(capsys):
    class Whole(Task):
        def summarize(self, values, split):
            return {"loss": {"300": 1.0}[str(len(values["loss"]))]}

    class Trained(Task):
        def summarize(self, values, split):
            return {"loss": 1 / float(np.abs(self.model.get_layer("logits").bias).sum())}

    train(Config(**with_task(Whole, dataset_args={"test_rows": 300})))
    assert "fails" not in capsys.readouterr().err
    assert train(Config(**with_task(Trained)))["status"] == "finished"
    assert "ZeroDivisionError" in capsys.readouterr().err


@pytest.mark.parametrize("hook", ["summarize", pytest.param("on_record", marks=pytest.mark.slow)])
def test_a_hook_that_fails_later_loses_no_step(hook, capsys):
    class Fails(Task):
        broken, step = None, 0

        def summarize(self, values, split):
            if self.broken == "summarize" and self.step == 6:
                raise ValueError("too late")
            return super().summarize(values, split)

        def on_record(self, record):
            self.step = record["step"]
            if self.broken == "on_record" and self.step == 9:
                raise ValueError("too late")

    flags = with_task(Fails, eval_every=9, patience=5)
    whole = train(Config(**flags, run_dir="whole"))
    Fails.broken = hook
    with pytest.raises(ValueError, match="too late"):
        train(Config(**flags, run_dir="run"))
    assert "checkpoint of step 9 is kept" in capsys.readouterr().err
    Fails.broken = None
    assert train(Config(**flags, run_dir="run"))["best"] == whole["best"]
    assert_same_run("run", "whole")


def test_a_generator_that_fails_loses_no_step():
    def flags(fail_at):
        data = Dataset(Generated(lambda steps: toys.counted_batches(13, 0, steps, fail_at)))
        return FLAGS | {"model": toys.two_classes, "dataset": data}

    with pytest.raises(LookupError, match="the simulator broke"):
        train(Config(**flags(8), run_dir="run"))
    assert Checkpoints(Path("run")).steps() == [7]
    train(Config(**flags(None), run_dir="run"))
    train(Config(**flags(None), run_dir="whole"))
    assert_same_run("run", "whole")


@pytest.mark.slow
@pytest.mark.parametrize("hook", ["on_epoch_end", "on_epoch_begin", "on_train_end"])
def test_what_callbacks_did_before_one_failed_is_taken_back(hook):
    def run(name, broken):
        def fail(epoch=2, logs=None):
            if broken and (hook == "on_train_end" or epoch == 2):
                raise ValueError("too late")

        last = keras.callbacks.LambdaCallback(**{hook: fail})
        flags = FLAGS | {"model": controlled.build, "steps": 32, "precision": "float64"}
        train(Config(**flags, run_dir=name), callbacks=[last])
        return Path("log.csv").read_text()

    log = run("whole", False)
    with pytest.raises(ValueError, match="too late"):
        run("run", True)
    steps = {"on_epoch_end": 24, "on_epoch_begin": 16, "on_train_end": 32}
    assert Checkpoints(Path("run")).steps() == [steps[hook]]
    assert run("run", False) == log
    assert_same_run("run", "whole")


@pytest.mark.slow
def test_a_resume_says_that_a_hook_for_batches_was_cut(capsys):
    def run(divisor):
        hook = lambda batch, logs: 1 / (batch - divisor)  # noqa: E731
        callback = keras.callbacks.LambdaCallback(on_train_batch_end=hook)
        train(Config(**FLAGS, run_dir="run"), callbacks=[callback])

    with pytest.raises(ZeroDivisionError):
        run(4)
    assert Checkpoints(Path("run")).steps() == [5]
    run(-1)
    assert "hook for batches had failed" in capsys.readouterr().err


@pytest.mark.slow
def test_weights_that_overflowed_are_not_saved_with_the_failure(capsys):
    def batches():
        yield np.full((2, 1), 1e10, "float32")

    flags = {"model": lambda spec: toys.OutputIsLoss(toys.Weighted(name="w")), "xla": "off"}
    flags |= {"dataset": Dataset(Generated(batches)), "optimizer": "sgd", "learning_rate": 1e30}
    with pytest.raises(RunError, match=r"ended before step 2\. [^.]*\.$"):
        train(Config(**flags, batch_size=2, steps=2, run_dir="run"))
    assert "could not be saved" in capsys.readouterr().err
    assert Checkpoints(Path("run")).steps() == []


@pytest.mark.parametrize("failing_at", [(None, 0, None), (2, None, 1), (3, 3, 3), (None,) * 3])
def test_workers_agree_on_who_failed_first(failing_at):
    barrier, messages = threading.Barrier(3, timeout=60), [b""] * 3

    def work(worker):
        def exchange(message):
            messages[worker] = message
            barrier.wait()
            gathered = list(messages)
            barrier.wait()
            return gathered

        try:
            for turn in range(4):
                if turn == failing_at[worker]:
                    raise OSError("broken")
                list(map(int, exchange(b"1")))
        except Exception as error:
            return failures.of_another(exchange, error)
        return failures.of_another(exchange)

    with concurrent.futures.ThreadPoolExecutor(3) as pool:
        told = list(pool.map(work, range(3)))
    first = min((turn for turn in failing_at if turn is not None), default=None)
    words = f"Worker {failing_at.index(first)} failed with OSError: broken"
    assert told == [None if turn == first else words for turn in failing_at]


@pytest.mark.slow
@pytest.mark.parametrize(
    "broken, step, cause", [("generator", 3, "the simulator broke"), ("test", 12, "disk is gone")]
)
def test_the_chief_saves_when_another_worker_fails(in_tmp, monkeypatch, broken, step, cause):
    monkeypatch.setenv("BROKEN", str(in_tmp))
    (in_tmp / broken).touch()
    flags = FLAGS | {"dataset": f"{failing.__file__}:data", "strategy": "multi_worker"}
    argv = as_argv(flags | {"run_dir": "run", "eval_every": 0})
    with workers(argv, argv) as (both, _):
        chief, second = (process.communicate(timeout=240)[0] for process in both)
        assert [process.returncode for process in both] == [1, 1]
    assert "error: Worker 1 failed with" in chief and "Traceback" not in chief, chief
    assert cause in chief and cause in second and "Traceback" in second
    assert Checkpoints(Path("run")).steps() == [step]
