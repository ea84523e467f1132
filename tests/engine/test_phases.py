"""Several updates a step, against a plain eager loop in float64."""

import json

import keras
import numpy as np
import pytest
import tensorflow as tf
from keras import layers

import trainer
from tests.engine.keras_models import X, Y, opened, seeded
from tests.support import largest_difference, records, saved_weights
from trainer import Phase, RunError, Task, UsageError


class Game(Task):
    """A critic with a gradient penalty, a generator, and a slow copy of the generator."""

    def __init__(self, **changes):
        def network(name, width):
            made = [layers.Dense(5, "tanh", name="a"), layers.Dense(width, name="b")]
            return keras.Sequential([keras.Input((4,)), *made], name=name)

        self.generator, self.critic = network("generator", 4), network("critic", 1)
        super().__init__(seeded(keras.Sequential([self.generator, self.critic], name="game")))
        self.target, self.changes = seeded(network("target", 4)), changes
        self.target.trainable = False

    def phases(self):
        critic = {"name": "critic", "loss": self.critic_loss, "variables": self.critic}
        return [
            Phase(**critic | {"repeats": 2, "rate_scale": 0.5} | self.changes),
            Phase("generator", self.generator_loss, "generator", keras.optimizers.Adam, every=2),
        ]

    def critic_loss(self, batch):
        fake = self.generator(batch.inputs)
        with tf.GradientTape() as tape:
            tape.watch(fake)
            score = self.critic(fake)[:, 0]
        penalty = (tf.norm(tape.gradient(score, fake), axis=1) - 1) ** 2
        return {"loss": score - self.critic(batch.inputs)[:, 0] + penalty, "penalty": penalty}

    def generator_loss(self, batch):
        fake = self.generator(batch.inputs)
        return tf.reduce_sum((fake - self.target(batch.inputs)) ** 2, 1) - self.critic(fake)[:, 0]

    def after_update(self, step):
        for slow, live in zip(self.target.weights, self.generator.weights, strict=True):
            slow.assign(slow + (live - slow) / tf.cast(step + 1, slow.dtype))


class Whole:
    inputs = tf.constant(X, tf.float64)


def by_hand(steps):
    game, losses = Game(), []
    optimizers = (
        keras.optimizers.SGD(lambda: tf.constant(0.05, tf.float64)),
        keras.optimizers.Adam(lambda: tf.constant(0.1, tf.float64)),
    )

    def update(loss, network, optimizer):
        with tf.GradientTape() as tape:
            value = tf.reduce_mean(loss())
        optimizer.apply(tape.gradient(value, network.trainable_weights), network.trainable_weights)
        return float(value)

    for step in range(1, steps + 1):
        for _ in range(2):
            losses.append(
                update(lambda: game.critic_loss(Whole)["loss"], game.critic, optimizers[0])
            )
        if step % 2 == 0:
            update(lambda: game.generator_loss(Whole), game.generator, optimizers[1])
        game.after_update(tf.constant(step, tf.int64))
    return game, np.mean(losses)


@pytest.mark.parametrize(
    "way",
    [
        {"xla": "on"},
        {"towers": 3},
        *(
            pytest.param(way, marks=pytest.mark.slow)
            for way in (
                {"towers": 3, "strategy": "mirrored"},
                {"towers": 2, "grad_accum": 2, "strategy": "replicated", "xla": "on"},
                {"towers": 2, "variable_device": "balanced", "input": "feed", "steps_per_loop": 3},
                {"towers": 2, "place": "critic=CPU:3", "reduce": "ordered", "xla": "on"},
            )
        ),
    ],
)
def test_each_phase_sees_the_weights_that_the_one_before_left(way):
    with opened(Game, ((X, Y), (X, Y)), steps=5, precision="float64", **way) as experiment:
        experiment.advance(1)
        experiment.advance(4)
        game, critic_loss = by_hand(5)
        wanted = [*game.model.get_weights(), *game.target.get_weights()]
        for got, right in zip(experiment.network.values().values(), wanted, strict=True):
            np.testing.assert_allclose(got, right, rtol=0, atol=1e-11)
        metrics = experiment.take_metrics()
        assert list(metrics) == ["loss", "critic_loss", "critic_penalty", "generator_loss"]
        assert metrics["critic_loss"] == pytest.approx(critic_loss, abs=1e-11)
        evaluated = experiment.evaluate()["test"]
        assert evaluated["generator_loss"] == pytest.approx(np.mean(game.generator_loss(Whole)))
        assert evaluated["loss"] == evaluated["critic_loss"] + evaluated["generator_loss"]


class Noisy(Game):
    def critic_loss(self, batch):
        noise = batch.random.normal((4,)) + keras.random.normal(batch.inputs.shape, seed=self.seed)
        return super().critic_loss(batch.with_inputs(batch.inputs + noise))

    seed = keras.random.SeedGenerator(0)


def train(folder, task=Noisy, **flags):
    flags = {"batch_size": 6, "steps": 6, "towers": 2, "xla": "off", "run_dir": folder} | flags
    return trainer.train(trainer.Config(model=lambda spec: task(), dataset=(X, Y), **flags))


@pytest.mark.parametrize(
    "precision", ["float32", pytest.param("mixed_float16", marks=pytest.mark.slow)]
)
def test_phases_resume_exactly_and_show_in_the_records_the_audit_and_the_timeline(
    tmp_path, precision
):
    class Widened(Noisy):
        def __init__(self):
            super().__init__()
            for layer in (*self.generator.layers, *self.critic.layers, *self.target.layers):
                layer.dtype_policy = "float32"

    flags = {"task": Widened, "ema": 0.5, "log_every": 1, "precision": precision}
    train(tmp_path / "whole", trace_steps="2-4", **flags)
    train(tmp_path / "cut", stop_after=3, **flags)
    train(tmp_path / "cut", **flags)
    assert largest_difference(*(saved_weights(tmp_path / run) for run in ("whole", "cut"))) == 0
    whole, cut = (
        [r["critic_loss"] for r in records(tmp_path / run) if "critic_loss" in r]
        for run in ("whole", "cut")
    )
    assert whole == cut
    if precision == "float32":
        assert ["generator_loss" in r for r in records(tmp_path / "whole")] == [False, True] * 3
    trace = json.loads((tmp_path / "whole/timeline/step_000004.json").read_text())
    summaries = (
        json.loads(path.read_text())["summary"]
        for path in sorted(tmp_path.glob("whole/timeline/step*.json"))
    )
    assert [summary["first"] for summary in summaries] == [True, False, False]  # for the generator
    names = {event["name"] for event in trace["traceEvents"]}
    for phase in ("critic", "generator"):
        assert any(name.startswith(f"{phase}/tower_1/backward/") for name in names)
    audit = json.loads((tmp_path / "whole/audit.json").read_text())
    assert [phase["name"] for phase in audit["phases"]] == ["critic", "generator"]


def test_every_run_of_every_phase_has_draws_of_its_own():
    class Drawing(Task):
        def phases(self):
            return [Phase(name, self.drawn, "*", repeats=2) for name in "ab"]

        def drawn(self, batch):
            sign = tf.sign(batch.random.normal((64,)))
            return tf.reduce_sum(self.model(sign), 1) * 13

    def build():
        return Drawing(
            keras.Sequential([keras.Input((64,)), layers.Dense(1, None, False, "zeros")])
        )

    with opened(build, steps=1, learning_rate=1, towers=2) as experiment:
        experiment.advance(1)
        (kernel,) = experiment.network.values().values()
    # Each weight is a sum of 4 x 13 signs. Their variance is 52, or 104 if any two runs draw alike.
    assert 30 < np.mean(kernel**2) < 78


def test_a_loss_may_hold_a_gradient_by_the_weights():
    def penalty(model, inputs):
        with tf.GradientTape() as tape:
            score = tf.reduce_sum(model(inputs) ** 2)
        return tf.linalg.global_norm(tape.gradient(score, model.trainable_weights))

    class Flat(Task):
        def loss(self, batch, outputs):
            return tf.fill(batch.ids.shape, penalty(self.model, batch.inputs))

    def network():
        return seeded(keras.Sequential([keras.Input((4,)), layers.Dense(2, "tanh")]))

    with opened(lambda: Flat(network()), steps=1, precision="float64") as experiment:
        experiment.advance(1)
        model = network()
        with tf.GradientTape() as tape:
            loss = penalty(model, Whole.inputs)
        gradients = tape.gradient(loss, model.trainable_weights)
        trained = experiment.network.values().values()
        for got, first, gradient in zip(trained, model.get_weights(), gradients, strict=True):
            np.testing.assert_allclose(got, first - 0.1 * gradient, rtol=0, atol=1e-12)


def test_a_fault_names_its_phase():
    def diverges(batch):
        return tf.reduce_sum(game.critic(batch.inputs), 1) / 0

    def build():
        nonlocal game
        return (game := Game(loss=diverges))

    game = None
    with opened(build) as experiment, pytest.raises(RunError, match="Step 1, phase critic: "):
        experiment.advance(3)


def test_a_task_may_keep_plain_values_under_the_names_of_these_hooks():
    class Older(Task):
        phases, after_update = 3, "nothing"

    with opened(lambda: Older(keras.Sequential([keras.Input((4,)), layers.Dense(3)]))) as older:
        assert older.metric_names == ("loss", "accuracy")


class Idle(Task):
    def after_update(self, step):
        print(step)


@pytest.mark.parametrize(
    ("build", "words"),
    [
        (lambda: Game(name="generator"), "listed twice"),
        (lambda: Game(name="the critic"), "letters, digits"),
        (lambda: Game(every=0), "every=0"),
        (lambda: Game(variables="critc"), "matches no trainable variable"),
        (
            lambda: Game(variables=keras.Sequential([keras.Input((4,)), layers.Dense(1)])),
            "not a trainable weight of",
        ),
        (lambda: Game(optimizer=keras.optimizers.SGD()), "Give its class"),
        (lambda: Game(loss=lambda batch: {"score": batch.inputs[:, 0]}), 'no "loss"'),
        (
            lambda: Idle(keras.Sequential([keras.Input((4,)), layers.Dense(3)])),
            "assigns to no weight",
        ),
    ],
)
def test_a_phase_that_cannot_mean_what_it_says_is_refused(build, words):
    with pytest.raises(UsageError, match=words), opened(build):
        pass
