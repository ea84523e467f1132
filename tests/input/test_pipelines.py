"""A user's tf.data pipeline, against what plain iteration and the same arrays give."""

import itertools
import json
import re
import threading

import keras
import numpy as np
import pytest
import tensorflow as tf
from PIL import Image
from trainer.input import generators, iterators
from trainer.input.loading import open_data
from trainer.input.pipelines import reading, seeding
from trainer.input.sources import ragged

from tests.support import as_argv, largest_difference, saved_weights, start, trained_weights
from trainer import Config, Dataset, Generated, RunError, Task, UsageError, train
from trainer.assembly.experiment import open_experiment

Source = tf.data.Dataset
X = np.random.default_rng(0).normal(size=(22, 3)).astype("float32")
Y, W = np.arange(22) % 3, np.linspace(0, 1, 22, dtype="float32")
HELD_OUT = [13, 9, 2, 8, 12, 14]  # as in the runs of format 1
QUICK = {"xla": "off", "optimizer": "momentum", "learning_rate": 0.05}


@pytest.fixture(autouse=True)
def _no_global_seed():
    """Building a model in another test sets it."""
    tf.random.set_seed(None)


def linear(spec):
    layers = [keras.layers.Flatten(), keras.layers.Dense(spec.num_classes)]
    return keras.Sequential([keras.Input(spec.input_shape), *layers])


def slices(*arrays):
    return Source.from_tensor_slices(arrays or (X, Y))


def jitter(x, y):
    return x + tf.random.normal(x.shape), y


def augmented():
    return slices().shuffle(22).map(jitter, num_parallel_calls=4, deterministic=False).prefetch(2)


def from_python(make, shape=(3,)):
    signature = tf.TensorSpec(shape), tf.TensorSpec(shape[:-1], tf.int64)
    return Source.from_generator(make, output_signature=signature)


def sentences():
    return Source.range(22).map(lambda n: (tf.range(1, 2 + n // 4), n % 2))


def opened(dataset, **flags):
    return open_data(Config(model=linear, dataset=dataset, **flags))


def batches(dataset, count, first=1, **flags):
    """Those of steps `first` to `count`."""
    config, data = opened(dataset, **{"steps": count} | flags)
    steps = range(first, count + 1)
    return list(generators.rows(data.dataset.train, config.batch_size, 0, steps, 0, print))


def rows(dataset, count, first=1, **flags):
    """Their examples, end to end."""
    made = (each.examples.arrays() for each in batches(dataset, count, first, **flags))
    return [np.concatenate(arrays) for arrays in zip(*made, strict=True)]


def every(split):
    return split.take(np.arange(len(split)))


@pytest.mark.parametrize(
    "make",
    [
        slices,
        lambda: slices().batch(4),
        lambda: slices().cache().repeat().batch(4, drop_remainder=True).prefetch(2),
        lambda: slices().filter(lambda x, y: y >= 0),
        lambda: from_python(lambda: zip(X, Y, strict=True)),
        lambda: from_python(
            lambda: ((X[n : n + 4], Y[n : n + 4]) for n in range(0, 22, 4)), (None, 3)
        ),
    ],
)
def test_passes_follow_one_another_and_no_short_batch_is_lost(make):
    inputs, labels = rows(make(), 13, batch_size=4, rebatch=True)
    assert np.array_equal(inputs, X[np.arange(52) % 22])
    assert np.array_equal(labels, Y[np.arange(52) % 22])


def test_its_own_batches_are_the_steps_and_an_epoch_has_each_once():
    made = batches(slices().batch(8), 5)
    assert [each.ids.tolist() for each in made[1:4]] == [
        [*range(8, 16)],
        [*range(16, 22)],
        [*range(8)],
    ]
    assert [each.epochs[0] for each in made] == [0, 0, 0, 1, 1]
    assert np.array_equal(made[2].examples.inputs, X[16:])
    assert opened(slices().batch(8))[1].epoch_size == 24


def test_a_seeded_shuffle_gives_the_order_that_it_gives_by_itself():
    def pipeline():
        return slices().shuffle(22, seed=3)

    found = rows(pipeline, 11, batch_size=4)[0]
    assert np.array_equal(found, [x for x, _ in pipeline().repeat(2).as_numpy_iterator()])
    assert not np.array_equal(found, rows(pipeline, 11, batch_size=4, seed=1)[0])


def test_unseeded_draws_follow_the_seed_and_are_new_in_each_pass(capsys):
    flags = {"batch_size": 4, "deterministic_input": True}
    first = rows(augmented, 11, **flags)[0]
    assert len(np.unique(first[:, 0])) == 44
    assert np.array_equal(rows(augmented, 11, first=8, **flags)[0], first[28:])
    assert not np.isin(rows(augmented, 11, seed=1, **flags)[0], first).any()
    assert "warning" not in capsys.readouterr().err


@pytest.mark.parametrize(
    ("make", "cause"),
    [
        (augmented, "deterministic=False"),
        (lambda: slices().map(jitter, num_parallel_calls=2), "in a parallel stage"),
        (lambda: slices().map(jitter).prefetch(4).take(9), "made ahead"),
        (
            lambda: Source.range(2).interleave(lambda _: slices(), 2, 1, 2, deterministic=False),
            "deterministic=False",
        ),
    ],
)
def test_a_race_between_its_threads_is_told(make, cause, capsys):
    opened(make)
    assert re.search(f"{cause}, so this run cannot be repeated", capsys.readouterr().err)


def seeded(make, seed=0):
    with seeding.seeded(seed):
        return np.array(list(make().repeat(2).as_numpy_iterator()))


def test_draws_stay_apart_or_together_as_they_were_written():
    def draws(*before):
        return *before, *(tf.random.uniform([], seed=seed) for seed in (None, 7))

    _, a, b, c, d = seeded(lambda: Source.range(9).map(draws).map(draws), seed=5).T
    assert (a != c).all() and (b == d).all()
    left, right = seeded(lambda: Source.zip(*[Source.range(30).shuffle(30)] * 2)).T
    assert (left != right).any()


def test_a_shuffle_inside_a_function_draws_anew_and_repeats():
    def inner():
        return Source.range(2).flat_map(lambda _: Source.range(30).shuffle(30))

    orders = seeded(inner).reshape(4, 30)
    assert len(np.unique(orders, axis=0)) == 4
    assert np.array_equal(seeded(inner), orders.ravel())


def test_shuffles_with_one_seed_stay_in_step():
    def zipped():
        left, right = (Source.range(30).shuffle(30, seed=3) for _ in range(2))
        return Source.zip(left.take(30), right)

    inputs, labels = seeded(zipped, seed=5).T
    assert (inputs == labels).all()


def by_class():
    parts = [slices(X[n::2], Y[n::2]).shuffle(11, reshuffle_each_iteration=False) for n in range(2)]
    train = Source.sample_from_datasets([part.take(6).shuffle(6) for part in parts])
    return train, parts[1].skip(6).concatenate(parts[0].skip(6))


def after_a_cache():
    cached = slices().shuffle(22).cache()
    list(cached)
    return cached.skip(10).shuffle(12), cached.take(10)


def by_an_unseeded_generator():
    order = np.random.default_rng().permutation(22)
    return slices(X[order[10:]], Y[order[10:]]).shuffle(12), slices(X[order[:10]], Y[order[:10]])


@pytest.mark.parametrize("make", [by_class, after_a_cache, by_an_unseeded_generator])
def test_held_out_examples_are_not_trained_on_under_any_seed(make):
    data = opened(make, seed=3, batch_size=4)[1]
    held = every(data.dataset.test).inputs
    trained = generators.rows(data.dataset.train, 4, 0, range(1, 10), 0, print)
    assert len(held) == 10 and not any(np.isin(b.examples.inputs, held).any() for b in trained)


def test_the_examples_that_an_unseeded_shuffle_holds_out_are_part_of_the_format():
    def split():
        fixed = Source.range(22).shuffle(22, reshuffle_each_iteration=False)
        return fixed.take(6)

    assert seeded(split, seed=4)[:6].tolist() == HELD_OUT


def test_a_parallel_map_stays_parallel():
    all_there = threading.Barrier(2, timeout=60)

    def load(row):
        all_there.wait()
        return X[row]

    def read(row):
        return tf.ensure_shape(tf.numpy_function(load, [row], tf.float32), (3,)), row % 2

    assert np.array_equal(rows(Source.range(8).map(read, 2).batch(4), 2)[0], X[:8])


@pytest.mark.parametrize(
    ("make", "is_saved"),
    [
        (lambda: slices().shuffle(22).batch(4).prefetch(2), True),
        (lambda: slices().shuffle(22).repeat().batch(4), True),
        (lambda: slices().shuffle(22), True),
        (lambda: slices().shuffle(22).map(jitter).batch(4), False),
    ],
)
def test_a_resume_goes_on_from_the_iterator_s_checkpoint(make, is_saved, monkeypatch, capsys):
    monkeypatch.setattr(reading, "_MARK_BLOCKS", 2)
    monkeypatch.setattr(reading, "_MARK_SECONDS", 0)
    first = opened(make, steps=40, batch_size=4)[1].dataset.train.batches
    made, saved = [], {}
    for done, batch in zip(range(1, 41), first.rows(4, 0), strict=False):
        made.append(batch)
        saved[done] = first.saved(done, 4)
    for done in 17, 18, 23:
        again = opened(make, steps=40, batch_size=4)[1].dataset.train.batches
        again.restore(saved[done])
        assert bool(saved[done]) == is_saved
        for found, wanted in zip(again.rows(4, done), made[done:], strict=False):
            assert all(map(np.array_equal, tf.nest.flatten(found), tf.nest.flatten(wanted)))
        assert ("from its start" in capsys.readouterr().out) != is_saved


def test_a_checkpoint_of_another_pipeline_gives_way_to_its_start(monkeypatch):
    monkeypatch.setattr(reading, "_MARK_BLOCKS", 2)
    first, other = (
        opened(make, steps=9)[1].dataset.train.batches
        for make in (lambda: slices().batch(4), lambda: slices().prefetch(1).batch(4))
    )
    wanted = list(itertools.islice(first.rows(4, 0), 9))[-1]
    other.restore(first.saved(8, 4))
    assert first.saved(8, 4) and np.array_equal(next(other.rows(4, 8)).ids, wanted.ids)


def test_take_and_skip_of_an_unseeded_shuffle_stay_apart_or_are_refused():
    def pair():
        fixed = slices().shuffle(22, reshuffle_each_iteration=False)
        return fixed.skip(6).shuffle(16), fixed.take(6)

    held = every(opened(pair)[1].dataset.test).inputs
    assert not np.isin(rows(pair, 12, batch_size=4, seed=3)[0], held).any()
    moving = slices().shuffle(22)
    with pytest.raises(UsageError, match="test examples would be trained on"):
        opened((moving.skip(6), moving.take(6)))


def test_a_pipeline_trains_alike_in_any_place_and_across_a_resume(tmp_path):
    flags = QUICK | {"model": linear, "epochs": 2, "batch_size": 6, "deterministic_input": True}
    expected = trained_weights(**flags, dataset=augmented, grad_accum=2)
    flags |= {"towers": 2, "run_dir": tmp_path}
    tf.random.set_seed(None)
    with pytest.raises(UsageError, match="--input=feed would have no effect.*`stream`"):
        train(Config(**flags, dataset=augmented, input="feed"))
    train(Config(**flags, dataset=augmented, stop_after=5, input="stream"))
    assert train(Config(**flags, dataset=augmented, strategy="mirrored"))["step"] == 8
    assert largest_difference(saved_weights(tmp_path), expected) < 1e-6


def drawn_in_fives():
    return augmented().batch(5)


RECUT = QUICK | {"model": f"{__file__}:linear", "dataset": f"{__file__}:drawn_in_fives"}
RECUT |= {"steps": 6, "rebatch": True, "deterministic_input": True}


@pytest.mark.slow
@pytest.mark.parametrize(
    "way",
    [
        {"strategy": "replicated", "towers": 2},
        {"strategy": "mirrored", "towers": 2},
        {"strategy": "sharded", "towers": 2},
        {"strategy": "multi_worker", "local_workers": 2},
    ],
)
def test_batches_that_are_cut_anew_and_drawn_in_turn_are_the_same_everywhere(way, tmp_path):
    process = start(*as_argv(RECUT | way | {"run_dir": tmp_path}))
    assert process.wait() == 0, process.stdout.read()
    assert largest_difference(saved_weights(tmp_path), trained_weights(**RECUT)) < 1e-6


def test_ids_and_epochs_count_passes_and_a_task_initializes_from_a_whole_one():
    class Adapting(Task):
        def initialize(self, train):
            self.seen = every(train).inputs

    large = np.arange(300, dtype="float32").reshape(100, 3)
    flags = {
        "dataset": slices(large, np.arange(100) % 2).batch(40),
        "steps": 3,
        "rebatch": True,
    } | QUICK
    with open_experiment(Config(model=lambda spec: Adapting(linear(spec)), **flags)) as made:
        assert np.array_equal(made.task.seen, large)
        blocks = list(made.inputs.blocks(2))
    assert blocks[0].rows.ids[0].tolist() == [*range(80, 100), *range(20)]
    assert blocks[0].rows.epochs[0].tolist() == [0] * 20 + [1] * 20


def test_resident_data_is_the_same_as_its_arrays(tmp_path):
    flags = QUICK | {"model": linear, "steps": 6, "batch_size": 5, "run_dir": tmp_path}
    train(Config(**flags, dataset=slices().batch(8), input="resident"))
    expected = trained_weights(**flags | {"dataset": (X, Y)})
    assert largest_difference(saved_weights(tmp_path), expected) == 0
    with pytest.raises(UsageError, match="--input .*once, into rows there, pass after pass here"):
        train(Config(**flags, dataset=slices()))


def test_a_hold_out_reads_the_rows():
    dataset = opened(slices().shuffle(22), validation_split=0.25)[1].dataset
    both = np.concatenate([every(dataset.train).inputs, every(dataset.validation).inputs])
    assert len(dataset.validation) == 6 and sorted(both[:, 0]) == sorted(X[:, 0])


def test_the_batches_set_a_batch_size_that_nobody_chose(capsys):
    config, data = opened(slices().batch(8))
    assert (config.batch_size, data.examples, data.spec.input_shape) == (8, 22, (3,))
    assert "batch size is 8" in capsys.readouterr().err


def test_dicts_texts_words_and_weights():
    texts, words = [f"é{n}" for n in range(22)], np.array(["b", "c", "a"])[Y]
    pipeline = slices({"x": X, "text": texts}, words, W)
    data = opened({"train": pipeline, "val": pipeline.batch(5), "test": pipeline.take(2)})[1]
    assert data.spec.class_names == ("a", "b", "c") and len(data.dataset.test) == 2
    for found in every(data.dataset.validation).arrays(), rows(pipeline, 2, batch_size=11):
        for own, given in zip(found, [texts, X, (Y + 1) % 3, W], strict=True):
            assert np.array_equal(own, given)
    assert opened(Source.from_tensor_slices(X))[1].spec.label_shape is None


@pytest.mark.parametrize(
    "batch", [lambda s: s, lambda s: s.padded_batch(4), lambda s: s.ragged_batch(4)]
)
def test_sequences_are_padded_to_the_longest_of_all_splits(batch):
    expected = np.array([[n if n < 2 + row // 4 else 0 for n in range(1, 7)] for row in range(22)])
    pair = batch(sentences().take(12)), batch(sentences())
    assert np.array_equal(rows(pair, 3, batch_size=4, rebatch=True)[0], expected[:12])
    assert np.array_equal(every(opened(pair, rebatch=True)[1].dataset.test).inputs, expected)
    bucketed = opened(batch(sentences()), length_buckets=(4, 8))[1]
    assert np.array_equal(every(bucketed.dataset.train).inputs[:, :6], expected)


def test_keras_s_image_folders_keep_their_classes_and_repeat(tmp_path):
    for n in range(12):
        (folder := tmp_path / ["cat", "dog"][n % 2]).mkdir(exist_ok=True)
        Image.new("RGB", (4, 4), (n, 0, 0)).save(folder / f"{n}.png")

    def pictures():
        return keras.utils.image_dataset_from_directory(tmp_path, image_size=4, batch_size=5)

    assert opened(pictures)[1].spec.class_names == ("cat", "dog")
    images, labels = rows(pictures, 4)
    assert np.array_equal(images[:, 0, 0, 0] % 2, labels)
    assert np.array_equal(rows(pictures, 4)[0], images)


def test_records_in_files_with_python_in_a_parallel_map_repeat(tmp_path):
    for number in range(3):
        with tf.io.TFRecordWriter(str(tmp_path / f"{number}.rec")) as writer:
            for row in X[number * 7 : number * 7 + 7]:
                writer.write(row.tobytes())

    def parse(record):
        x = tf.io.decode_raw(record, tf.float32)
        return tf.numpy_function(lambda x: x + np.float32(np.random.rand()), [x], tf.float32), 1

    def records():
        files = Source.list_files(str(tmp_path / "*.rec"))
        rows = files.interleave(
            tf.data.TFRecordDataset, 3, num_parallel_calls=3, deterministic=False
        )
        return rows.map(parse, num_parallel_calls=4).prefetch(8)

    assert opened(records, epochs=1)[1].examples == 21
    flags = {"batch_size": 7, "deterministic_input": True}
    whole = rows(records, 9, **flags)[0]
    assert len(np.unique(whole[:, 0])) == 63
    assert np.array_equal(rows(records, 9, first=5, **flags)[0], whole[28:])


def test_python_that_no_seed_governs_is_warned_of(capsys):
    def noise(draw):
        return from_python(lambda: ((draw(3), n % 2) for n in range(8)))

    assert np.array_equal(*(rows(noise(np.random.rand), 3, batch_size=4)[0] for _ in range(2)))
    assert "cannot be repeated" not in capsys.readouterr().err
    opened(noise(np.random.default_rng().random))
    assert "cannot be repeated or resumed exactly" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("make", "flags", "message"),
    [
        (lambda: slices().batch(8), {"batch_size": 4}, "batches of 8, and --batch_size=4"),
        (augmented, {"input": "resident"}, "one draw would be trained on"),
        (lambda: slices().shuffle(22).batch(4, True), {"input": "resident"}, "drop_remainder"),
        (lambda: slices().repeat(), {"input": "resident"}, "has no end"),
        (lambda: slices().repeat(2), {"test_split": 0.2}, "repeats"),
        (lambda: (slices(), slices().repeat()), {}, "test pipeline .* has no end"),
        (lambda: (slices(), slices(X[:, :2], Y)), {}, "Prepare both in the same way"),
        (lambda: slices().take(0), {}, "is empty"),
        (lambda: slices().window(2), {}, "flat_map"),
        (lambda: slices({"a": (X, X)}, Y), {}, "flat list or dict"),
        (lambda: sentences().padded_batch(4), {"test_split": 0.2}, "shapes of their own"),
        (lambda: slices(tf.sparse.from_dense(X), Y), {}, "ragged or sparse"),
        (lambda: (X, Y), {"rebatch": True}, "no batches to cut anew"),
        (lambda: (X, Y), {"deterministic_input": True}, "no pipeline runs"),
        (lambda: slices([b"\xff"], [0]), {}, "not UTF-8"),
        (lambda: Source.from_tensors((X, Y)), {}, "one example or a batch"),
        (
            lambda: sentences().padded_batch(4, None, (np.int64(9),) * 2),
            {"rebatch": True},
            "padded_shapes",
        ),
        (lambda: {"train": slices(), "tset": slices()}, {}, "Did you mean test"),
    ],
)
def test_what_cannot_be_done_as_written_is_refused(make, flags, message):
    with pytest.raises(UsageError, match=message):
        opened(make(), **flags)


@pytest.mark.slow
def test_what_the_start_of_an_endless_pipeline_did_not_show_is_refused():
    late = Source.counter().map(lambda n: (tf.zeros(3), n % 2 + n // 6000))
    with pytest.raises(UsageError, match="labels such as 2.*class_names"):
        rows(late, 3, batch_size=3000)
    assert rows(Dataset(late, class_names=tuple("abc")), 3, batch_size=3000)[1].max() == 2
    once = iter(range(10**6))
    spent = from_python(lambda: ((X[0], n % 2) for n, _ in zip(once, range(4), strict=False)))
    opened(spent)
    with pytest.raises((RunError, UsageError), match="is empty|gave nothing"):
        once = iter(range(4))
        rows(spent, 9, batch_size=2)


def held_out(batch_size):
    for n in range(0, 22, batch_size // 4):
        yield [X[n : n + 8], Y[n : n + 8, None]]


def test_a_finite_generator_or_a_pipeline_is_a_test_set_beside_any_training_data():
    def endless(batch_size):
        while True:
            yield X[:batch_size], Y[:batch_size]

    reference = f"{__name__}:held_out"
    for dataset, flags in [
        (Dataset(Generated(endless), Generated(held_out)), {}),
        (Dataset(Generated(endless), slices()), {}),
        (endless, {"test_dataset": reference}),
        ((X, Y), {"test_dataset": reference}),
        (slices(), {"test_dataset": f"{__name__}:slices"}),
        (((X, Y), slices().batch(5)), {}),
    ]:
        data = opened(dataset, batch_size=4, **flags)[1]
        inputs, labels = every(data.dataset.test)
        assert np.array_equal(inputs, X) and np.array_equal(labels, Y)
        assert data.spec.num_classes == 3


def test_a_held_out_generator_with_no_end_is_refused(monkeypatch):
    monkeypatch.setattr(ragged, "MOST_ROWS", 100)
    for batches, message in [
        (lambda: iter(lambda: (X, Y), None), "has not ended after 110"),
        (lambda steps: iter(()), "takes `steps`"),
        (lambda: iter(()), "gives no examples"),
        (lambda: zip(X, Y, strict=True), "a row an example"),
        (lambda: iter([(X, Y), (X, W)]), "unlike its first batch"),
    ]:
        with pytest.raises(UsageError, match=message):
            opened(Dataset(slices(), Generated(batches)))


@pytest.mark.parametrize(
    "batch", [[X, Y], [X, Y, W], [X, Y.tolist()], [X.tolist(), Y.tolist()], (tf.constant(X), Y)]
)
def test_a_generator_may_yield_a_list(batch):
    sample = opened(Generated(lambda: iter([batch])), batch_size=22)[1].sample
    assert np.array_equal(sample.inputs, X) and np.array_equal(sample.labels, Y)


@pytest.mark.parametrize(
    "batch",
    [
        None,
        3,
        "text",
        (),
        {},
        (X, Y, W, W),
        (X[0], Y[0]),
        (X, Y[:3]),
        ([X, Y.tolist()], Y),
        ({"a": {"b": X}}, Y),
        ({"a": None}, Y),
        ([[1], [1, 2]] * 11, Y),
        (X, [None] * 22),
        (X, Y.astype("datetime64[D]")),
        list(zip(X, Y, strict=True)),
        iter([X, Y]),
    ],
)
def test_any_other_yield_is_refused(batch):
    with pytest.raises(UsageError, match="batch for step 1"):
        opened(Generated(lambda: iter([batch])), batch_size=22)


USERS_FILE = """
import keras, numpy as np, tensorflow as tf
noise = keras.layers.GaussianNoise(0.1)

def data():
    x = np.random.default_rng(0).normal(size=(50, 4)).astype("float32")
    rows = tf.data.Dataset.from_tensor_slices((x, (x[:, 0] > 0).astype("int32")))
    def augment(x, y):
        return noise(x, training=True) * tf.random.uniform([], 0.5, 1.5), y
    train = rows.skip(10).cache().shuffle(40).map(augment, num_parallel_calls=tf.data.AUTOTUNE)
    return train.batch(16).prefetch(tf.data.AUTOTUNE), rows.take(10).batch(4)

def build(spec):
    return keras.Sequential([keras.Input(spec.input_shape), keras.layers.Dense(2)])
"""


@pytest.mark.slow
def test_workers_resume_a_mirrored_run_from_the_command_line(tmp_path):
    def run(*argv):
        process = start(*argv, cwd=tmp_path)
        output = process.communicate(timeout=600)[0]
        assert process.returncode == 0, output
        return output

    (tmp_path / "mine.py").write_text(USERS_FILE)
    flags = QUICK | {"model": f"{tmp_path}/mine.py:build", "dataset": f"{tmp_path}/mine.py:data"}
    flags |= {"epochs": 3, "reduce": "ordered"}
    argv = [*as_argv(flags), "--run_dir=run"]
    run(*argv, "--strategy=mirrored", "--towers=2", "--stop_after=4")
    run(*argv, "--strategy=multi_worker", "--local_workers=2")
    expected = trained_weights(**flags, grad_accum=2)
    assert largest_difference(saved_weights(tmp_path / "run"), expected) == 0
    scored = run("eval", "run", "--json")
    assert "warning" not in scored and json.loads(scored.splitlines()[-1])["eval"]["examples"] == 10


def test_a_variable_that_it_reads_may_not_be_set():
    strength, noise = tf.Variable(1.0, name="strength"), keras.layers.GaussianNoise(0.1)
    data = slices().map(lambda x, y: (noise(x, training=True) * strength, y)).batch(11).prefetch(1)
    with open_experiment(Config(model=linear, dataset=data, steps=4, **QUICK)) as experiment:
        experiment.advance(2)
        experiment.advance(1)
        strength.assign(0.1)
        with pytest.raises(UsageError, match="'strength:0' has changed"):
            experiment.advance(1)


def test_the_end_of_an_iterator_is_found_with_no_op_that_fails(monkeypatch):
    """Its error would now and then reach the thread that trains."""
    iterator = iter(tf.data.Dataset.range(3).map(lambda n: (n, None, tf.ragged.range(n))))
    monkeypatch.setattr(type(iterator), "_next_internal", lambda self: pytest.fail("it may fail"))
    found = [(int(n), none, rows.to_list()) for n, none, rows in iterators.elements(iterator)]
    assert found == [(0, None, [[]]), (1, None, [[0]]), (2, None, [[0, 1]])]
