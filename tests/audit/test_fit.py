"""The expected peak of whole steps, whether it fits a card, and the advice if it does not."""

import json
from pathlib import Path

import pytest
import tensorflow as tf
from trainer.input.loading import open_data
from trainer.input.modes import reading

from tests.audit.large import REPEATS, WIDTH
from tests.support import as_argv, toy
from trainer import Config, RunError
from trainer.assembly.out_of_memory import OutOfMemory
from trainer.audit import exhaustion
from trainer.cli.main import main
from trainer.devices import cards, setup

LARGE = Path(__file__).with_name("large.py")
PLAIN_WEIGHTS, PLAIN_DATA = 212, 101 * (6 * 4 + 8)

pytestmark = pytest.mark.usefixtures("predict")  # which skips where GPUs cannot be predicted


def flags_of(model, **flags):
    return toy(data="plain_data", xla="off", **flags) | {"model": f"{LARGE}:{model}"}


def on_gpus(audit):
    return [device for device in audit["memory"]["devices"] if device["name"].startswith("GPU")]


def audited(flags, *more, exit_code=0):
    assert main(["audit", *as_argv(flags), *more]) == exit_code
    return json.loads(Path("audit.json").read_text())


def test_the_split_has_the_variables_of_each_device(predict):
    first, second = on_gpus(predict(optimizer="adam", ema=0.9, towers=2, batch_size=2))
    held, sent = first["most_bytes_by_role"], second["most_bytes_by_role"]
    assert 3 * PLAIN_WEIGHTS <= held["optimizer"] < 4 * PLAIN_WEIGHTS  # with some counters
    assert sent["optimizer"] == 0
    for device in (first, second):
        assert device["most_bytes_by_role"]["weights"] >= PLAIN_WEIGHTS
        assert device["most_bytes_by_role"]["gradients"] >= PLAIN_WEIGHTS
        assert PLAIN_DATA <= device["bytes_by_role"]["data"] < 1.2 * PLAIN_DATA
        assert device["peak_bytes"] == sum(device["bytes_by_role"].values())


@pytest.mark.parametrize(
    ("flags", "share"),
    [({}, 1), ({"grad_accum": 4}, 1 / 4), ({"precision": "mixed_bfloat16"}, 1 / 2)],
)
def test_activations_of_a_terabyte_are_counted_and_not_made(predict, flags, share):
    rows = 1 << 22
    audit = predict(f"{LARGE}:repeating", batch_size=rows, steps=1, model_args="blocks=2", **flags)
    layers = on_gpus(audit)[0]["bytes_by_role"]["activations"] / (rows * REPEATS * WIDTH * 4)
    assert 9 <= layers / share <= 11.1  # the input and 8 outputs, and a gradient or two


def test_a_run_that_fits_is_told_so_and_gets_no_advice(in_tmp, capsys):
    flags = toy("plain", "plain_data", xla="off")
    memory = audited(flags, "--card_memory=1.5GiB", "--strict")["memory"]
    assert (memory["fits"], memory["advice"]) == (True, None)
    assert memory["devices"][-1]["card_bytes"] == 3 << 29
    assert "It fits: GPU:0 needs 0% of a card of 1.6 GB." in capsys.readouterr().out


@pytest.mark.parametrize("size", ["24", "0GB", "GB", "-1GB", "24 gallons"])
def test_a_card_needs_a_size_with_a_unit(size, in_tmp, capsys):
    assert main(["audit", f"--card_memory={size}"]) == 2
    assert "such as 24GB" in capsys.readouterr().err


def test_data_that_would_crowd_the_card_is_streamed_as_a_run_would(in_tmp):
    flags = toy("plain", "plain_data", xla="off", dataset_args="rows=100000")
    assert audited(flags, "--card_memory=5MB")["input"] == "stream"
    memory = audited(flags | {"input": "resident"}, "--card_memory=3MB")["memory"]
    assert memory["advice"][0]["add"] == ["--input=stream"]


@pytest.mark.parametrize("mode", ["feed", "stream"])
def test_the_peak_allows_for_the_fastest_reading_however_slow_it_was(predict, monkeypatch, mode):
    held = []
    for seconds in (0, 1e9):  # which give windows of 1 step and of 100
        monkeypatch.setattr(reading, "_WINDOW_SECONDS", seconds)
        (card,) = on_gpus(predict(input=mode, batch_size=8, steps=1000))
        held.append(card["bytes_by_role"]["data"])
    row = 6 * 4 + 3 * 8  # its inputs, label, id and epoch
    assert held[0] == held[1] == pytest.approx(4 * 100 * 8 * row, rel=0.01)


@pytest.mark.slow
def test_every_piece_of_advice_gives_the_peak_that_it_states(in_tmp, capsys):
    flags = flags_of("repeating", batch_size=64)
    memory = audited(flags, "--card_memory=25MB", "--strict", exit_code=1)["memory"]
    assert memory["fits"] is False and "  '--remat=unit*'\n" in capsys.readouterr().out
    assert memory["advice"][0]["add"] == ["--remat=unit*"]
    kinds = {each["add"][0].partition("=")[0] for each in memory["advice"]}
    assert kinds >= {"--remat", "--grad_accum", "--pipeline", "--strategy"}
    for each in memory["advice"]:
        followed = on_gpus(audited(flags, *each["add"], "--card_memory=1GB"))
        assert len(followed) == each["gpus"]
        assert max(device["peak_bytes"] for device in followed) == each["peak_bytes"]
        assert bool(each["changes"]) == each["add"][0].startswith("--precision")


@pytest.mark.slow
@pytest.mark.parametrize(("nested", "pattern"), [(False, "*"), (True, "encoder/*")])
def test_a_flat_transformer_is_advised_to_recompute_more_than_its_attention(
    nested, pattern, predict, in_tmp
):
    flags = {"batch_size": 64, "xla": "off", "model_args": f"nested={nested}"}
    peak = on_gpus(predict(f"{LARGE}:flat", **flags))[0]["peak_bytes"]
    card = f"--card_memory={0.7 * peak / 1e6:.0f}MB"
    first = audited(flags_of("flat") | flags, card)["memory"]["advice"][0]
    assert (first["add"], first["changes"]) == ([f"--remat={pattern}"], [])


@pytest.mark.slow
def test_state_that_is_too_large_needs_more_cards_which_leave_dropout_as_it_is(in_tmp):
    flags = flags_of("heavy", batch_size=16, optimizer="adam", place="dropout*=GPU:0")
    advice = audited(flags, "--card_memory=20MB")["memory"]["advice"]
    assert {each["add"][0] for each in advice} == {"--pipeline=4", "--strategy=sharded"}
    for each in advice:
        assert each["drop"] == ["--place"] and each["peak_bytes"] <= (
            18e6 if each["tight"] else 16e6
        )
        assert each["changes"] == []
    assert audited(flags, "--card_memory=1MB")["memory"]["advice"] == []


def failing(error, card, monkeypatch, **flags):
    monkeypatch.setattr(cards, "capacity", lambda device: card)
    config, data = open_data(Config(**toy("plain", "plain_data", xla="off", **flags)))
    with exhaustion.advised(config, data, setup.plan(config)):
        raise error


@pytest.mark.slow
def test_a_card_that_runs_out_though_the_step_fits_points_elsewhere(monkeypatch):
    with pytest.raises(RunError, match=r"(?s)^Out of memory on GPU:0\..*well within.*--eval_batch"):
        failing(OutOfMemory("GPU:0", "", "Halve it."), 10**9, monkeypatch)


def test_a_fault_in_the_advice_does_not_hide_the_error(monkeypatch, capsys):
    monkeypatch.setattr(exhaustion.memory, "expected", None)
    with pytest.raises(RunError, match=r"^Out of memory on GPU:0\. Halve it\.$"):
        failing(OutOfMemory("GPU:0", "", "Halve it."), 10**9, monkeypatch)
    assert "could not be estimated" in capsys.readouterr().err


def test_an_internal_error_with_no_full_card_is_left_as_it_is(monkeypatch):
    with pytest.raises(tf.errors.InternalError):
        failing(tf.errors.InternalError(None, None, "another fault"), 10**9, monkeypatch)
