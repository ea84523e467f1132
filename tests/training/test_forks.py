"""--fork_from, and what else steers a run, against plain Keras on the same rows."""

import shutil
from pathlib import Path

import keras
import numpy as np
import pytest
from safetensors.numpy import save_file
from trainer.input import order

from tests.support import records, saved_weights
from trainer import Config, Task, UsageError, load, train
from trainer.assembly.scheduling import schedule_of
from trainer.cli.main import main
from trainer.run_folder import bundles
from trainer.run_folder.checkpoints import Checkpoints
from trainer.training import forks

pytestmark = pytest.mark.usefixtures("in_tmp")
X, Y = np.random.default_rng(0).normal(size=(20, 4)).astype("float32"), np.arange(20) % 3
LOSS = keras.losses.SparseCategoricalCrossentropy(from_logits=True)


def build(spec=None):
    layers = [keras.layers.Dense(5, "tanh", name="first"), keras.layers.Dense(3, name="last")]
    model, random = keras.Sequential([keras.Input((4,)), *layers]), np.random.default_rng(1)
    model.set_weights([random.normal(0, 0.5, weight.shape) for weight in model.weights])
    return model


def data(shift=0.0):
    return X + shift, Y


def far():
    return data(3.0)


FLAGS = {"model": f"{__file__}:build", "dataset": f"{__file__}:data", "xla": "off", "log_every": 1}
FLAGS |= {"optimizer": "momentum", "learning_rate": 0.1, "batch_size": 6}


def by_keras(*stages):
    """Each stage has its rate, its inputs, its batches' positions and whether `first` trains."""
    model, optimizer = build(), keras.optimizers.SGD(1.0)
    velocities = [np.zeros(weight.shape) for weight in model.weights]
    for rate, inputs, positions, is_all in stages:
        for own in positions:
            rows, before = order.examples_at(own, 20, 0)[0], model.get_weights()
            model.compile(optimizer, LOSS, run_eagerly=True)
            model.train_on_batch(inputs[rows], Y[rows])
            slopes = [a - b for a, b in zip(before, model.get_weights(), strict=True)]
            for n in range(0 if is_all else 2, 4):
                velocities[n] = 0.9 * velocities[n] + slopes[n]
                before[n] = before[n] - rate * velocities[n]
            model.set_weights(before)
    return model.get_weights()


def assert_weights(run, wanted):
    for found, own in zip(saved_weights(run).values(), wanted, strict=True):
        np.testing.assert_allclose(found, own, atol=1e-5)


PARENT = 0.1, X, np.arange(18).reshape(3, 6), True


@pytest.mark.parametrize(
    ("flags", "stage"),
    [
        (
            {"batch_size": 4, "learning_rate": 0.02},
            (0.02, X, np.arange(18, 34).reshape(4, 4), True),
        ),
        pytest.param(
            {
                "batch_size": 5,
                "input": "feed",
                "freeze": "first",
                "towers": 2,
                "strategy": "sharded",
            },
            (0.1, X, np.arange(18, 38).reshape(4, 5), False),
            marks=pytest.mark.slow,
        ),
        pytest.param(
            {"dataset_args": "shift=1"},
            (0.1, X + 1, np.arange(24).reshape(4, 6), True),
            marks=pytest.mark.slow,
        ),
    ],
)
def test_a_fork_goes_on_with_the_state_and_the_place_and_then_resumes(flags, stage):
    train(Config(**FLAGS, steps=4, checkpoint_every=3, run_dir="parent"))
    fork = {"fork_from": "parent@3", "run_dir": "fork", "steps": 7} | flags
    train(Config(**fork, stop_after=5))
    Path("parent").rename("gone")
    train(Config(config="fork", run_dir="fork"))
    assert_weights("fork", by_keras(PARENT, stage))
    assert records("fork")[:3] == records("gone")[:3] and len(records("fork")) == 7


def test_what_a_fork_cannot_keep_is_refused():
    train(Config(**FLAGS, steps=2, run_dir="parent"))
    for flags, message in [
        ({"optimizer": "adam"}, "that of momentum, and the fork has adam"),
        ({"steps": 1}, "at step 2, past the 1"),
        ({"lora": 2}, "differs from the parent's in .*lora"),
        ({"fork_from": "parent@7"}, "one of the steps 2"),
        ({"fork_from": "nowhere"}, "no run folder"),
        ({"init_from": "parent"}, "exclude each other"),
    ]:
        with pytest.raises(UsageError, match=message):
            train(Config(**{"fork_from": "parent", "run_dir": "fork", "steps": 4} | flags))


def test_the_rate_warms_up_stays_and_then_falls():
    config = Config(
        lr_schedule="wsd", steps=10, warmup_steps=2, lr_decay_fraction=0.4, learning_rate=1
    )
    rates = [float(schedule_of(config, 1).rate(step)) for step in range(10)]
    assert rates == [0.5, 1, 1, 1, 1, 1, 1, 0.75, 0.5, 0.25]


def test_named_sets_are_evaluated_recorded_and_drawn():
    sets = {"near": f"{__file__}:data", "far": f"{__file__}:far"}
    summary = train(Config(**FLAGS, steps=2, eval_sets=sets, eval_every=1, run_dir="run"))
    model = load("run")
    for name, inputs in ("near", X), ("far", X + 3):
        assert summary[f"eval_{name}"]["loss"] == pytest.approx(float(LOSS(Y, model(inputs))), 1e-5)
        assert all(f"eval_{name}" in record for record in records("run"))
        assert f'"{name}"' in Path("run/report.html").read_text().replace("&#34;", '"')


def test_adapters_on_a_model_of_one_s_own_keep_its_weights_once():
    flags = FLAGS | {"lora": 2, "lora_except": "last", "steps": 4, "checkpoint_every": 2}
    train(Config(**flags, run_dir="run", stop_after=2))
    train(Config(**flags, run_dir="run"))
    found, first = saved_weights("run"), build().get_weights()
    assert np.array_equal(found["sequential/first/kernel"], first[0])
    assert np.array_equal(found["sequential/first/bias"], first[1])
    assert found["sequential/first/lora_kernel_b"].any() and len(found) == 6
    assert not np.allclose(found["sequential/last/kernel"], first[2])
    stored = Checkpoints(Path("run"))._reader(Path("run/checkpoints/step_000004"))
    assert not any(
        key.startswith(("weights", "optimizer")) and "first/kernel" in key
        for key in stored.get_variable_to_shape_map()
    )
    merged = found["sequential/first/lora_kernel_a"] @ found["sequential/first/lora_kernel_b"]
    np.testing.assert_allclose(load("run").layers[0].kernel, first[0] + merged, atol=1e-6)
    assert main(["verify", "--config=run", "--only=keras"]) == 0


@pytest.mark.parametrize("name", ["own.keras", "own.weights.h5", "own.safetensors"])
def test_a_run_starts_from_a_file_of_keras_s_or_of_safetensors(name):
    model = build()
    model.compile(keras.optimizers.Adam(), LOSS, run_eagerly=True)
    model.train_on_batch(X, Y)
    if name.endswith("tensors"):
        save_file(
            {f"sequential/{w.path.partition('/')[2]}": w.numpy() for w in model.weights}, name
        )
    else:
        (model.save if name.endswith("keras") else model.save_weights)(name)

    def compiled(spec):
        (fresh := build()).compile(keras.optimizers.Adam(0.0), LOSS)
        return Task(fresh)

    train(Config(model=compiled, dataset=data, steps=1, init_from=name, run_dir="run", xla="off"))
    assert_weights("run", model.get_weights())


def table(name, **columns):
    rows = [columns, *zip(*columns.values(), strict=True)]
    Path(name).write_text("".join(",".join(map(str, row)) + "\n" for row in rows))
    return name


A, B, C = X.T[:3]
TABLES = {"model": "mlp", "xla": "off", "batch_size": 4}


@pytest.mark.parametrize("inputs", ["raw", "features"])
@pytest.mark.parametrize("flag", ["fork_from", "init_from"])
def test_weights_meet_their_own_columns_in_a_table_of_another_order(flag, inputs):
    flags = TABLES | {"table_inputs": inputs}
    same, other = table("same.csv", a=A, b=B, c=C, y=Y), table("other.csv", c=C, a=A, b=B, y=Y)
    train(Config(**flags, dataset=same, steps=2, run_dir="parent"))
    flags |= {flag: "parent", "steps": 4, "lr_schedule": "constant"}
    train(Config(**flags, dataset=same, run_dir="same"))
    train(Config(**flags, dataset=other, run_dir="other", stop_after=3))
    Path("parent").rename("gone")
    train(Config(config="other", run_dir="other"))
    assert_weights("other", saved_weights("same").values())


def test_a_fork_of_a_regression_takes_whole_numbers_for_quantities():
    train(Config(**TABLES, dataset=table("a.csv", a=A, b=B, y=C), steps=2, run_dir="parent"))
    train(
        Config(fork_from="parent", dataset=table("b.csv", a=A, b=B, y=Y), steps=3, run_dir="fork")
    )
    assert "accuracy" not in records("fork")[-1] and records("fork")[-1]["step"] == 3


def test_data_that_gives_the_weights_another_meaning_is_refused():
    def animals(other):
        return np.where(Y, "cat", other)

    train(
        Config(**TABLES, dataset=table("a.csv", a=A, b=B, y=animals("dog")), steps=2, run_dir="p")
    )
    for columns, message in [
        (
            {"a": A, "b": B, "y": animals("ant")},
            "'cat' as number 0, and in this data it is number 1",
        ),
        ({"b": B, "c": C, "y": animals("dog")}, "for the columns a, b, and b.csv has b, c"),
    ]:
        with pytest.raises(UsageError, match=message):
            train(Config(fork_from="p", dataset=table("b.csv", **columns), steps=3, run_dir="fork"))
    Path("a.txt").write_text("bcd" * 99), Path("b.txt").write_text("abc" * 99)
    gpt = {"model": "gpt", "model_args": "layers=1,width=8,heads=1", "context": 4, "xla": "off"}
    train(Config(**gpt, dataset="a.txt", steps=1, run_dir="text"))
    with pytest.raises(UsageError, match="'b' as number 0, .* one --tokenizer"):
        train(Config(**gpt, dataset="b.txt", steps=1, init_from="text", run_dir="other"))


def test_large_values_wait_on_the_disk_so_that_the_state_is_not_held_twice(monkeypatch):
    held, read = [], Checkpoints._values

    def watched(*arguments):
        found = read(*arguments)
        held.append({k for k, v in found.items() if isinstance(v, np.ndarray) and v.ndim == 2})
        return found

    monkeypatch.setattr(bundles, "LARGE", 10)
    monkeypatch.setattr(Checkpoints, "_values", watched)
    flags = FLAGS | {"lr_schedule": "constant", "steps": 4, "run_dir": "parent"}
    train(Config(**flags, stop_after=2))
    train(Config(fork_from="parent", run_dir="fork"))
    train(Config(**flags))
    assert len(held) >= 2 and not any(held)
    for run in ("parent", "fork"):
        assert_weights(run, by_keras((0.1, X, np.arange(24).reshape(4, 6), True)))
    load("parent")
    assert {key.partition("/")[0] for key in held[-1]} == {"weights"}


def test_a_checkpoint_that_its_run_prunes_while_a_fork_is_built_is_named(monkeypatch):
    def pruning(*arguments):
        shutil.rmtree("parent/checkpoints")
        return facts(*arguments)

    facts = forks.facts
    monkeypatch.setattr(bundles, "LARGE", 10)
    monkeypatch.setattr(forks, "facts", pruning)
    train(Config(**FLAGS, steps=2, run_dir="parent"))
    with pytest.raises(UsageError, match="step_000002 was removed while it was being read"):
        train(Config(fork_from="parent", steps=4, run_dir="fork"))
