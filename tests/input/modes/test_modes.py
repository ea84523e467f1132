import multiprocessing
import traceback

import numpy as np
import pytest
from trainer.input import order
from trainer.input.modes import choice

from tests import toys
from tests.support import largest_difference, saved_weights, toy, trained_weights
from trainer import Config, Dataset, Examples, Generated, RunError, Split, UsageError, train
from trainer.assembly.experiment import open_experiment


class Logged(Split):
    """Makes its rows up, so it may be of any size, and notes which were read."""

    def __init__(self, size, width=6, broken=None):
        self.size, self.width, self.broken, self.read = size, width, broken, []

    def __len__(self):
        return self.size

    def take(self, rows):
        if self.broken in rows:
            raise UsageError(f"row {self.broken} is truncated")
        self.read += list(rows)
        return Examples(np.sin(rows[:, None] * np.arange(self.width), dtype="float32"), rows % 2)


def on(split, **flags):
    return Config(
        **toy("plain", xla="off", **flags) | {"dataset": Dataset(split, class_names=("a", "b"))}
    )


@pytest.mark.slow
def test_the_three_modes_give_equal_weights_on_cifar10(cifar10):
    flags = {"dataset": "cifar10", "data_dir": cifar10, "towers": 2, "steps": 3, "batch_size": 16}
    resident, stream, feed = (
        trained_weights(**flags, input=mode) for mode in ("resident", "stream", "feed")
    )
    assert largest_difference(resident, stream) == largest_difference(resident, feed) == 0


@pytest.mark.parametrize("mode", ["stream", "feed"])
def test_a_resume_reads_from_its_own_step_on(mode):
    split = Logged(10_000)
    with open_experiment(on(split, input=mode, steps=30, steps_per_loop=7)) as experiment:
        experiment.restore({"loop/step": np.int64(20)})
        split.read.clear()
        experiment.advance(10)
    assert sorted(split.read) == sorted(
        order.examples_at(np.arange(20 * 13, 30 * 13), 10_000, 0)[0]
    )


def test_a_stream_reads_a_bounded_way_ahead_of_data_of_any_size():
    split = Logged(10**12)
    with open_experiment(on(split, steps=10**6, steps_per_loop=2)) as experiment:
        experiment.advance(4)
        assert experiment.inputs.name == "stream" and "GB" in experiment.input_reason
    assert len(split.read) < 64 + 13 * 2 * 30


@pytest.mark.parametrize("mode", ["resident", "stream", "feed"])
def test_a_reader_s_error_arrives_as_it_was_raised(mode):
    with (
        pytest.raises(UsageError, match="^row 1 is truncated$"),
        open_experiment(on(Logged(200, broken=1), input=mode, steps=20)) as experiment,
    ):
        experiment.advance(20)


def test_data_that_does_not_fit_is_refused_before_it_is_read(monkeypatch):
    monkeypatch.setattr(choice, "free_bytes", lambda place, supply: 5_000_000)
    split = Logged(100_000)
    with (
        pytest.raises(UsageError, match=r"6\.4 MB of 5\.0 MB free.*--input=stream"),
        open_experiment(on(split, input="resident", towers=2)),
    ):
        pass
    assert len(split.read) < 100


def test_split_resident_data_gives_each_replica_its_own_rows_once_an_epoch():
    with open_experiment(
        on(Logged(30), resident_split=True, towers=3, batch_size=6, steps=5)
    ) as experiment:
        window = experiment.inputs.window(0)[0]
        for replica in range(3):
            own = window.replicas[replica]
            steps = [experiment.inputs.rows(own, window.cursor(step), replica) for step in range(5)]
            ids = np.concatenate([rows.ids for rows in steps])
            assert sorted(ids) == list(range(replica, 30, 3))
            assert np.array_equal(
                np.concatenate([rows.examples.inputs for rows in steps]),
                Logged(30).take(ids).inputs,
            )


def generated(**flags):
    return toy("two_classes", "counted_batches", xla="off", **flags)


@pytest.mark.slow
def test_a_generator_gives_one_result_in_any_windows_and_across_a_resume(tmp_path):
    expected, others = trained_weights(**generated()), multiprocessing.active_children()
    assert largest_difference(trained_weights(**generated(steps_per_loop=3)), expected) == 0
    train(Config(**generated(run_dir=tmp_path, stop_after=3)))
    train(Config(**generated(run_dir=tmp_path, feed_workers=2)))
    assert largest_difference(saved_weights(tmp_path), expected) == 0
    assert multiprocessing.active_children() == others


def test_a_generator_that_takes_no_steps_is_replayed_on_resume(tmp_path):
    dataset = Dataset(Generated(lambda: toys.counted_batches(13, 0, range(1, 11))))
    flags = generated(run_dir=tmp_path) | {"dataset": dataset}
    train(Config(**flags, stop_after=4))
    train(Config(**flags))
    assert largest_difference(saved_weights(tmp_path), trained_weights(**generated())) == 0
    with pytest.raises(RunError, match="ended before step 11.*--steps=10"):
        train(Config(**flags | {"steps": 12}))


def test_a_generator_is_not_streamed():
    with pytest.raises(UsageError, match="--input=stream would have no effect.*`feed`"):
        trained_weights(**generated(input="stream"))


def test_a_generator_s_exception_ends_the_run_with_its_traceback():
    with open_experiment(
        Config(**generated(dataset_args="fail_at=5", steps_per_loop=3))
    ) as experiment:
        with pytest.raises(LookupError, match="the simulator broke") as caught:
            experiment.advance(10)
        assert experiment.step == 4
    assert traceback.extract_tb(caught.tb)[-1].name == "counted_batches"


@pytest.mark.parametrize(
    ("fault", "message"),
    [
        ("fail_at=5", "(?s)in counted_batches.*the simulator broke"),
        ("die_at=5", "step 5 died with exit code 3"),
    ],
)
@pytest.mark.slow
def test_a_failed_feed_worker_does_not_hang_the_run(fault, message):
    with pytest.raises(RunError, match=message):
        trained_weights(**generated(feed_workers=1, dataset_args=fault))


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (generated(input="resident"), "cannot be resident"),
        (generated(epochs=2), "no epochs"),
        (toy(feed_workers=2, xla="off"), "is for a generator"),
        (
            generated() | {"dataset": Dataset(Generated(lambda: toys.counted_batches(5, 0, [1])))},
            "--batch_size=13",
        ),
    ],
)
def test_a_mode_that_cannot_work_is_refused(flags, message):
    with pytest.raises(UsageError, match=message):
        trained_weights(**flags)


def test_feed_workers_find_a_generator_that_a_user_s_file_returned(tmp_path):
    (tmp_path / "made.py").write_text(
        "import numpy as np, trainer\n"
        "def batches(steps):\n"
        "    for step in steps:\n"
        "        yield np.full((13, 6), step, 'float32'), np.arange(13) % 2\n"
        "def data():\n"
        "    return trainer.Dataset(trainer.Generated(batches))\n"
    )
    flags = generated() | {"dataset": f"{tmp_path}/made.py:data"}
    assert (
        largest_difference(trained_weights(**flags, feed_workers=2), trained_weights(**flags)) == 0
    )
