"""A user's optimizer function and schedule, and Adam's flags."""

import numpy as np
import pytest
from keras import optimizers as o
from keras.optimizers import schedules as s

from tests.engine.beside_keras import assert_close, compiled, flags_for, ours, stock
from tests.support import largest_difference, records, saved_weights, toy
from trainer import Config, UsageError, train

PLAIN = compiled(lambda model: None)


def test_weight_decay_is_decoupled_under_a_user_s_adamw():
    want = compiled(lambda model: o.AdamW(0.1, weight_decay=0.5))
    got = ours(PLAIN, optimizer=o.AdamW, learning_rate=0.1, weight_decay=0.5)[0]
    assert_close(got, stock(want), want)


@pytest.mark.slow
def test_weight_decay_joins_the_gradient_of_an_optimizer_with_no_decay():
    flags = {"learning_rate": 0.1, "weight_decay": 0.5}
    own, built_in = (ours(PLAIN, optimizer=each, **flags)[0] for each in (o.Adam, "adam"))
    assert_close(own, built_in, PLAIN)


def test_a_function_s_own_schedule_is_recorded_and_refuses_the_flag():
    def own(learning_rate):
        return o.SGD(s.InverseTimeDecay(0.12, 1, 1))

    np.testing.assert_allclose(ours(PLAIN, optimizer=own)[1], [0.12, 0.06, 0.04, 0.03], rtol=1e-6)
    for flag in ({"learning_rate": 0.1}, {"lr_schedule": "cosine"}, {"warmup_steps": 2}):
        with pytest.raises(UsageError, match="holds a schedule of its own"):
            ours(PLAIN, optimizer=own, **flag)


def test_adam_takes_its_betas_and_epsilon():
    want = compiled(lambda model: o.Adam(0.1, 0.5, 0.7, 0.03))
    flags = {"adam_beta_1": 0.5, "adam_beta_2": 0.7, "adam_epsilon": 0.03, "learning_rate": 0.1}
    assert_close(ours(PLAIN, **flags)[0], stock(want), want)
    with pytest.raises(UsageError, match="--adam_epsilon"):
        Config(optimizer="sgd", adam_epsilon=0.1)


@pytest.mark.parametrize("xla", ["off", pytest.param("on", marks=pytest.mark.slow)])
def test_a_function_gives_shares_of_the_rate_and_warm_up_multiplies_them(xla):
    def halved(step, steps):
        return 1 if step < steps / 2 else 0.5

    flags = {"optimizer": "sgd", "learning_rate": 0.2, "warmup_steps": 2, "xla": xla}
    weights, rates = ours(PLAIN, lr_schedule=halved, **flags)
    want = compiled(lambda model: o.SGD(s.PiecewiseConstantDecay([0, 1], [0.1, 0.2, 0.1])))
    assert rates == [0.1, 0.2, 0.1, 0.1]
    assert_close(weights, stock(want), want)


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ({"lr_schedule": lambda epoch, lr: lr}, "a function of `step` and `steps`"),
        ({"lr_schedule": s.CosineDecay}, "an instance of a Keras"),
        ({"lr_schedule": lambda step, steps: 1 - step / 2}, "-0.5 for step=3"),
        ({"lr_schedule": lambda step, steps: None}, "None for step=0"),
        ({"lr_schedule": s.PolynomialDecay(0.1, 2, -0.1)}, "for step=2"),
        ({"lr_schedule": s.CosineDecay(0.1, 4), "learning_rate": 0.1}, "gives the rate itself"),
    ],
)
def test_a_bad_schedule_is_refused_before_the_first_step(flags, message, tmp_path):
    with pytest.raises(UsageError, match=message):
        train(Config(**flags_for(PLAIN, **flags), run_dir=tmp_path))
    assert not (tmp_path / "metrics.jsonl").exists()


@pytest.mark.slow
@pytest.mark.parametrize(
    "source",
    [
        "def falling(step, steps): return 120 / (1 + step)",
        "import keras\nfalling = keras.optimizers.schedules.InverseTimeDecay(0.120, 1, 1)",
    ],
)
def test_a_schedule_from_a_file_resumes_unless_it_was_edited(source, in_tmp):
    (in_tmp / "rates.py").write_text(source)
    flags = toy("plain", "plain_data", xla="off", steps=4, log_every=1, learning_rate=None)
    train(Config(**flags, lr_schedule="rates.py:falling", run_dir="whole"))
    rates = [record["learning_rate"] for record in records("whole")]
    np.testing.assert_allclose(rates, [0.12, 0.06, 0.04, 0.03], rtol=1e-6)
    train(Config(config="whole", run_dir="cut", stop_after=2))
    train(Config(**flags, lr_schedule="rates.py:falling", run_dir="cut"))
    assert largest_difference(saved_weights("cut"), saved_weights("whole")) == 0
    (in_tmp / "rates.py").write_text(source.replace("120", "130"))
    with pytest.raises(UsageError, match="some of its rates"):
        train(Config(config="cut", run_dir="cut"))
