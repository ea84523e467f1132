"""The first steps of the research examples, against eager Keras loops in float64.

The loops share only the examples' layers, first weights, rows and random numbers.
"""

import contextlib
import math
import re
import runpy
import shlex

import keras
import numpy as np
import pytest
import tensorflow as tf
from trainer.input.order import examples_at
from trainer.input.sources import Request, open_dataset

import trainer
from benchmarks import research
from tests.support import ROOT, saved_weights
from trainer import Config
from trainer.assembly.experiment import open_experiment
from trainer.cli.main import main
from trainer.randomness import ExampleDraws, seed_of_phase

EXAMPLES = ROOT / "examples"
SEED, BATCH = 3, 13  # three towers get 5, 4 and 4 rows
ON_TOWERS = pytest.mark.parametrize("towers", [1, 3])


@pytest.fixture(scope="module")
def data():
    """So few images that the fourth step crosses into the second epoch."""
    examples = open_dataset(Request("fashion_sample")).train.take(np.arange(45))
    return examples.inputs, examples.labels


@contextlib.contextmanager
def opened(example, data, **flags):
    flags |= {"batch_size": BATCH, "seed": SEED, "precision": "float64", "xla": "off"}
    config = Config(model=f"{EXAMPLES}/{example}.py:build", dataset=data, **flags)
    with open_experiment(config) as experiment:
        yield experiment


def copy_of(model):
    """With stock batch norm, which sees the whole batch here."""

    def stock(layer):
        config = layer.get_config()
        config.pop("synchronized", None)
        return type(layer).from_config(config)

    copy = keras.models.clone_model(model, clone_function=stock, recursive=True)
    copy.set_weights(model.get_weights())
    return copy


def batch_at(step, data, seed=SEED):
    rows, epochs = examples_at(np.arange(BATCH) + step * BATCH, len(data[0]), SEED)
    draws = ExampleDraws(seed, tf.constant(epochs), tf.constant(rows))
    return data[0][rows] / 255, data[1][rows], draws


def stock_adam(beta_1=0.9, beta_2=0.999):
    """Keras would round Python's floats to float32."""
    beta_1, beta_2, epsilon = (tf.constant(value, tf.float64) for value in (beta_1, beta_2, 1e-7))
    return keras.optimizers.Adam(beta_1=beta_1, beta_2=beta_2, epsilon=epsilon)


def descend(optimizer, rate, model, loss, *arguments):
    with tf.GradientTape() as tape:
        value = loss(*arguments)
    optimizer.learning_rate = np.float64(rate)
    optimizer.apply(tape.gradient(value, model.trainable_weights), model.trainable_weights)
    return float(value)


def cosine(step, steps):
    return (1 + math.cos(math.pi * step / steps)) / 2


def assert_same(model, reference):
    for got, wanted in zip(model.weights, reference.get_weights(), strict=True):
        np.testing.assert_allclose(got.numpy(), wanted, rtol=0, atol=1e-10, err_msg=got.path)


@pytest.mark.slow
@ON_TOWERS
def test_the_gan_takes_five_steps_of_the_critic_for_each_of_the_generator(data, towers):
    def critic_loss(real, draws):
        fake = generator(draws.normal((32,)))
        share = tf.reshape(draws.uniform((1,)), [-1, 1, 1, 1])
        mixed = tf.Variable(share * fake + (1 - share) * real)
        with tf.GradientTape() as tape:
            total = tf.reduce_sum(critic(mixed))
        norms = tf.norm(tf.reshape(tape.gradient(total, mixed), [BATCH, -1]), axis=1)
        gap = tf.reduce_mean(critic(fake)) - tf.reduce_mean(critic(real))
        return gap + 10 * tf.reduce_mean(tf.square(norms - 1))

    def generator_loss(draws):
        return -tf.reduce_mean(critic(generator(draws.normal((32,)))))

    with opened("wgan_gp", data, steps=11, towers=towers) as experiment:
        generator, critic = map(copy_of, experiment.task.model.layers)
        adams, losses = [stock_adam(0.5, 0.9) for _ in range(2)], ([], [])
        for step in range(11):
            rate = 0.001 * (1 - step / 11)
            real, _, draws = batch_at(step, data, seed_of_phase(SEED, 0, step))
            losses[0].append(descend(adams[0], rate, critic, critic_loss, real, draws))
            if step in (4, 9):
                *_, draws = batch_at(step, data, seed_of_phase(SEED, 1, len(losses[1])))
                losses[1].append(descend(adams[1], rate, generator, generator_loss, draws))
        experiment.advance(11)
        assert_same(experiment.task.critic, critic)
        assert_same(experiment.task.generator, generator)
        metrics = experiment.take_metrics()
        assert metrics["critic_loss"] == pytest.approx(np.mean(losses[0]), abs=1e-10)
        assert metrics["generator_loss"] == pytest.approx(np.mean(losses[1]), abs=1e-10)


def views_of(images, draws):
    tall, top, wide, left, mirrored, gain = (draws.uniform((1,)).numpy()[:, 0] for _ in range(6))

    def stretched(image, axis, size, offset):
        length = 27 * (0.6 + 0.4 * size)
        points = np.linspace(0, length, 28) + offset * (27 - length)
        return np.apply_along_axis(lambda line: np.interp(points, range(28), line), axis, image)

    for n, image in enumerate(images):
        crop = stretched(stretched(image, 0, tall[n], top[n]), 1, wide[n], left[n])
        yield (np.fliplr(crop) if mirrored[n] < 0.5 else crop) * (0.5 + gain[n])


@pytest.mark.slow
@ON_TOWERS
def test_simclr_has_the_negatives_and_the_statistics_of_the_whole_batch(data, towers):
    def nt_xent(views):
        codes = model(views, training=True)
        codes /= tf.norm(codes, axis=1, keepdims=True)
        likeness = tf.exp(codes @ tf.transpose(codes) / 0.2)
        others = 1 - np.eye(2 * BATCH)
        twins = np.roll(np.eye(2 * BATCH), BATCH, 1)
        shares = tf.reduce_sum(likeness * twins, 1) / tf.reduce_sum(likeness * others, 1)
        return -tf.reduce_mean(tf.math.log(shares))

    with opened("simclr", data, steps=5, towers=towers, model_args="width=4") as experiment:
        model, adam, losses = copy_of(experiment.task.model), stock_adam(), []
        for step in range(5):
            images, _, draws = batch_at(step, data)
            views = np.stack([*views_of(images, draws), *views_of(images, draws)])
            losses.append(descend(adam, 0.005 * cosine(step, 5), model, nt_xent, views))
        experiment.advance(5)
        assert_same(experiment.task.model, model)
        assert experiment.take_metrics()["loss"] == pytest.approx(np.mean(losses), abs=1e-10)


@pytest.fixture(scope="module")
def teacher_run(data, tmp_path_factory):
    folder = tmp_path_factory.mktemp("teacher")
    np.savez(folder / "data.npz", x=data[0], y=data[1])
    flags = [f"--model={EXAMPLES}/distillation.py:convnet", f"--dataset={folder}/data.npz"]
    assert main([*flags, "--batch_size=15", "--precision=float64", f"--run_dir={folder}/run"]) == 0
    return folder / "run"


@pytest.mark.slow
@ON_TOWERS
def test_the_student_learns_from_a_teacher_that_stays_as_its_run_left_it(data, teacher_run, towers):
    def loss(images, labels):
        logits = student(images)
        wanted, got = tf.nn.softmax(teacher(images) / 2), tf.nn.softmax(logits / 2)
        soft = tf.reduce_sum(wanted * tf.math.log(wanted / got)) / BATCH
        hard = tf.reduce_mean(tf.nn.sparse_softmax_cross_entropy_with_logits(labels, logits))
        return 0.75 * 4 * soft + 0.25 * hard

    arguments = {"teacher": str(teacher_run), "soft": 0.75}
    with opened("distillation", data, steps=5, towers=towers, model_args=arguments) as experiment:
        student, teacher = copy_of(experiment.task.model), copy_of(experiment.task.teacher)
        saved = saved_weights(teacher_run)
        teacher.set_weights([saved[weight.path] for weight in teacher.weights])
        adam, losses = stock_adam(), []
        for step in range(5):
            images, labels, _ = batch_at(step, data)
            losses.append(descend(adam, 0.005 * cosine(step, 5), student, loss, images, labels))
        experiment.advance(5)
        assert_same(experiment.task.model, student)
        assert_same(experiment.task.teacher, teacher)
        assert experiment.take_metrics()["loss"] == pytest.approx(np.mean(losses), abs=1e-10)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("example", "pictures"), [("wgan_gp", 1), ("simclr", 1), ("distillation", 2)]
)
def test_an_example_runs_by_the_commands_of_its_docstring(in_tmp, example, pictures):
    told = runpy.run_path(str(EXAMPLES / f"{example}.py"))["__doc__"]
    for command in told.split("python -m trainer")[1:]:
        argv = [word.replace("=examples/", f"={EXAMPLES}/") for word in shlex.split(command)]
        own_folder = [] if "--run_dir" in command else ["--run_dir=run"]
        assert main([*argv, *own_folder, "--steps=5", "--xla=off"]) == 0
    assert len(list(in_tmp.glob("run/*/figure_*.png"))) == pictures
    assert main(["predict", "run", "--dataset=fashion_sample", "--output=out.npz"]) == 0
    assert all(len(values) == 1000 for values in np.load("out.npz").values())
    assert main(["export", "run", "--output=model.keras"]) == 0


@pytest.mark.slow
@pytest.mark.parametrize(
    ("example", "ways"),
    [  # for phases, for rows that meet, and for a frozen teacher
        ("wgan_gp", "resume,mirrored,sharded,keras"),
        ("simclr", "multi_worker,pipeline,keras"),
        ("distillation", "resume,sharded,remat,keras"),
    ],
    ids=lambda value: "" if "," in value else value,
)
def test_verify_passes(example, ways, teacher_run, capsys):
    flags = [f"--model={EXAMPLES}/{example}.py:build", f"--dataset={teacher_run.parent}/data.npz"]
    own = f"teacher={teacher_run}" if example == "distillation" else "width=4"
    flags += [f"--only={ways}"]
    flags += ["--precision=float64"] * (example != "distillation")  # which decides in any case
    assert main(["verify", *flags, f"--model_args={own}", "--batch_size=13", "--steps=5"]) == 0
    output = capsys.readouterr().out
    assert re.search(r"OK: the same weights in (\d+) of \1 ways", output), output


@pytest.mark.slow
def test_simclr_has_no_finding_in_the_audit(in_tmp):
    flags = [f"--model={EXAMPLES}/simclr.py:build", "--model_args=width=4", "--batch_size=16"]
    assert main(["audit", *flags, "--towers=2", "--strict"]) == 0


def test_loading_a_teacher_leaves_the_names_of_the_student_s_layers_apart(teacher_run):
    before = keras.layers.Dense(1)
    trainer.load(teacher_run)
    assert keras.layers.Dense(1).name != before.name


def test_the_frechet_distance_has_its_closed_form():
    points = np.random.default_rng(0).normal(size=(50, 3)) @ [[1, 2, 0], [0, 1, 3], [0, 0, 1]]
    points -= points.mean(0)
    # The means are 3 apart, and one covariance is four times the other.
    wanted = 9 + np.trace(np.cov(points.T))
    assert research.frechet_distance(points, 2 * points + [1, 2, 2]) == pytest.approx(wanted)
