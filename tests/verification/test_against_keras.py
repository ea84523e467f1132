"""The reference agrees with a sound engine, and catches faults that all strategies share."""

import re
from pathlib import Path

import pytest

from trainer import classification
from trainer.assembly import pixel_scale
from trainer.base import gradients
from trainer.engine.loss.normalizer import LossNormalizer
from trainer.engine.optim.learning_rates import RateSchedule

CASES = Path(__file__).with_name("cases.py")
HELD, WHOLE = "held at one fixed draw", "as one micro-batch"
FAST = {"learning_rate": 0.05}
DECAY = FAST | {"weight_decay": 0.1}


def slow(*values):
    return pytest.param(*values, marks=pytest.mark.slow)


@pytest.mark.parametrize(
    ("model", "data", "flags", "notes"),
    [
        ("compiled", "one_hot", {}, []),
        ("mixed", "mixed_data", DECAY | {"optimizer": "lazy_adam", "batch_size": 4}, [HELD, WHOLE]),
        slow("compiled", "one_hot", {"weight_decay": 0.5, "warmup_steps": 2}, []),
        slow("compiled", "one_hot", FAST | {"lr_schedule": "step", "clip_norm": 0}, []),
        slow("plain", "weighted", {"class_weight": "0=3", "label_smoothing": 0.1}, []),
        slow("plain", "plain_data", DECAY | {"optimizer": "momentum", "clip_norm": 0.1}, []),
        slow("plain", "plain_data", {"lr_schedule": f"{CASES}:halving", "reduce": "ordered"}, []),
        slow("grouped", "plain_data", DECAY | {"lr_schedule": "cosine", "warmup_steps": 1}, []),
        slow("two_heads", "two_labels", DECAY | {"optimizer": "adamw", "towers": 1}, []),
        slow("two_classes", "counted_batches", {"precision": "float64"}, []),
        slow("recurrent_tagger", "tagged", {}, [HELD]),
        slow("game", "plain_data", FAST | {"lr_schedule": "linear"}, []),
        slow("game", "plain_data", {"precision": "mixed_float16", "loss_scale": 2**17}, []),
        slow("gathering", "plain_data", {}, []),
        slow("token_loss", "tagged", {}, []),
        slow("called_twice", "plain_data", {}, []),
        slow("convolving", "image_data", {"augment": "flip,shift"}, []),
        slow("attending", "mixed_data", DECAY | {"optimizer": "muon"}, [HELD]),
        slow("normalised", "plain_data", FAST, [WHOLE]),
        slow("adapted", "plain_data", {"precision": "mixed_bfloat16"}, []),
        slow(
            "plain",
            "plain_data",
            {"precision": "mixed_float16", "loss_scale": 2**19, "steps": 6},
            [],
        ),
    ],
)
def test_a_sound_engine_agrees_with_keras(verify, case, model, data, flags, notes):
    code, output = verify(only="keras", **case(model, data, **{"towers": 3} | flags))
    assert code == 0 and "OK: the same weights in 1 of 1 way." in output, output
    assert [note for note in (HELD, WHOLE, "want of float64") if note in output] == notes


def drop_the_mask(patch):
    patch.setattr(classification.Head, "mask", None)


def double_added_losses(patch):
    term = LossNormalizer.term
    patch.setattr(LossNormalizer, "term", lambda *args, **kwargs: 2 * term(*args, **kwargs))


def scale_pixels_twice(patch):
    patch.setitem(pixel_scale._EXCEPTIONS, "rescaled", (lambda *args: False, ""))


def run_the_schedule_late(patch):
    rate = RateSchedule.rate
    patch.setattr(RateSchedule, "rate", lambda self, done, *_: rate(self, done - done // 2))


def unscale_by_half(patch):
    unscaled = gradients.unscaled
    patch.setattr(
        gradients, "unscaled", lambda total, by: unscaled(total, None if by is None else by / 2)
    )


HALF = {"precision": "mixed_float16", "loss_scale": 128, "optimizer": "sgd"}


@pytest.mark.parametrize(
    ("plant", "model", "data", "flags", "found"),
    [
        (drop_the_mask, "tagger", "tagged", {"steps": 1}, "1, in the loss"),
        slow(double_added_losses, "penalised", "plain_data", {}, "1, in the loss"),
        slow(scale_pixels_twice, "rescaling", "image_data", {}, "1, in the loss"),
        slow(run_the_schedule_late, "plain", "plain_data", {"lr_schedule": "linear"}, "3, in hid"),
        slow(run_the_schedule_late, "only_float32", "plain_data", {"lr_schedule": "linear"}, "3"),
        slow(unscale_by_half, "plain", "plain_data", HALF, "1, in"),
    ],
)
def test_a_fault_that_the_strategies_share_is_caught(
    verify, case, monkeypatch, plant, model, data, flags, found
):
    flags = case(model, data, **flags)
    code, output = verify(only="keras", **flags)
    assert code == 0, output
    plant(monkeypatch)
    code, output = verify(only="towers,keras", **flags)
    assert code == 1 and f"FAILED: plain Keras differs at step {found}" in output, output
    assert re.search(r"^towers .*(identical|rounding)$", output, re.M)


@pytest.mark.slow
def test_a_synchronised_batch_norm_is_compared_on_towers(verify, case):
    code, output = verify(only="resume,mirrored,keras", **case("synchronised"))
    assert code == 0 and "against --towers=2 --grad_accum=1" in output, output
    assert "in 3 of 3 ways" in output and WHOLE not in output


@pytest.mark.slow
def test_what_keras_cannot_run_is_skipped_with_the_reason(verify, case):
    code, output = verify(only="repeat,keras", **case("only_in_graphs", steps=1))
    assert code == 0 and "1 of 2 ways; the rest were skipped" in output
    assert "skipped: plain Keras cannot run it (RuntimeError: no eager steps)" in output
