import re

import keras
import pytest
import tensorflow as tf
from trainer.input.loading import open_data

from tests.support import as_argv, toy
from trainer import Config
from trainer.cli.main import main
from trainer.strategies import reductions, summation_tree
from trainer.verification.verifier import Verifier


def verify(capsys, only, *names, **flags):
    code = main(["verify", f"--only={only}", *as_argv(toy(*names, steps=3, **flags))])
    return code, capsys.readouterr().out


@pytest.mark.slow
def test_a_sound_model_passes_and_rounding_is_told_apart(capsys):
    code, output = verify(capsys, "resume,ring,stream", towers=3)
    assert code == 0 and "OK: the same weights in 3 of 3 ways" in output
    assert re.search(r"resume +0 +- +identical", output)
    assert re.search(r"replicated, ring +\S+e-(0[7-9]|1\d) +\S+ +rounding", output)


@pytest.mark.slow
def test_a_fixed_order_passes_only_equal_bits(capsys, monkeypatch):
    flags = {"reduce": "ordered", "towers": 4}
    code, output = verify(capsys, "towers,add_n", "plain", "plain_data", **flags)
    assert code == 0 and re.search(r"replicated +0 +- +identical", output)

    def from_the_left(sums, numbers):
        return tf.add_n(list(sums.values()))

    monkeypatch.setattr(summation_tree, "total", from_the_left)
    code, output = verify(capsys, "towers", "plain", "plain_data", **flags)
    assert code == 1 and re.search(r"towers +\S+e-(0[7-9]|1\d) +- +DIFFERS", output)


def test_unseeded_tensorflow_randomness_is_caught(capsys):
    code, output = verify(capsys, "resume", "unseeded", "plain_data")
    assert (
        code == 1 and "layer.noise." in output and "DIFFERS from step 2, in logits/kernel" in output
    )


def test_faint_unseeded_numpy_randomness_is_caught(capsys):
    code, output = verify(capsys, "repeat", "fresh_numpy_noise", "plain_data", learning_rate=0.01)
    assert code == 1 and "first at step 1, in logits/kernel" in output


def test_a_fault_no_larger_than_float32_rounding_is_caught(capsys, monkeypatch):
    def slightly_wrong(terms, devices, turn):
        return [total * (1 + 1e-5) for total in reductions.ring(terms, devices, turn)]

    monkeypatch.setitem(reductions.BY_NAME, "ring", slightly_wrong)
    code, output = verify(capsys, "towers,ring", "plain", "plain_data")
    assert code == 1 and re.search(
        r"ring +\S+e-0[67] .*DIFFERS from step 1, in hidden/kernel", output
    )
    assert not re.search("towers  .*DIFFERS", output)


def test_a_model_with_no_float64_is_judged_without_it():
    def model(spec):
        inputs = keras.Input(spec.input_shape, dtype="float32")
        return keras.Model(inputs, keras.layers.Dense(3, dtype=tf.float32.name, name="d")(inputs))

    verifier = Verifier(
        *open_data(Config(**toy(data="plain_data", towers=3, steps=3) | {"model": model}))
    )
    outcome = verifier.check("ring")
    assert outcome.largest > 0 and not outcome.mismatch and "float32" in verifier.no_float64
