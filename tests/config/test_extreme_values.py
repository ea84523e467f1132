"""Numbers and model arguments that are out of range are refused, by name."""

import importlib
import inspect
import math

import pytest

from trainer import DataSpec, UsageError
from trainer.cli import commands
from trainer.cli.main import load_command, main
from trainer.config import layers, values
from trainer.config.flag import parse_all

LIMITS = {"clip_norm", "stall_seconds", "worker_timeout"}  # of which a huge one means none
IMAGES, TEXTS = DataSpec((16, 16, 3), 2, "uint8"), DataSpec((), 2, "string")
TOKENS = DataSpec((8,), 11, "int64", label_shape=(8,))


def is_numeric(flag):
    try:
        parsed = flag.parse("0.5" if "number" in flag.parse.__qualname__ else "1")
    except ValueError:
        return False
    return type(parsed[0] if isinstance(parsed, tuple) else parsed) in (int, float)


@pytest.mark.parametrize("value", ["1e40", "-1e40", "1e400", "nan", "inf", math.nan, 10**400])
def test_no_numeric_flag_takes_what_float32_cannot_hold(value):
    declared = {n: f for name in commands.NAMES for n, f in load_command(name).declared().items()}
    numeric = [name for name, flag in declared.items() if is_numeric(flag)]
    assert {"learning_rate", "steps", "epochs", "prices", "seconds"} <= set(numeric)
    for name in set(numeric) - (LIMITS if value == "1e40" else set()):
        with pytest.raises(UsageError, match=f"--{name}="):
            parse_all(declared, {name: value})
    with pytest.raises(UsageError, match="weight of class a"):
        parse_all(declared, {"class_weight": {"a": value}})


def test_a_literal_that_python_cannot_make_is_text():
    assert values.keywords("a={[1]:2}") == {"a": "{[1]:2}"}


@pytest.mark.parametrize("model", layers.BUILT_IN_MODELS)
@pytest.mark.parametrize("value", [-1, "what", 1e40, math.inf, 10**40, [0.5], {"a": 1}])
def test_every_argument_of_a_built_in_model_is_checked(model, value):
    build = importlib.import_module(f"trainer.models.{model}").build
    for name in list(inspect.signature(build).parameters)[1:]:
        if name != "embeddings":  # a flag of its own
            with pytest.raises(UsageError, match=f"--model_args: {name}"):
                build({"text_classifier": TEXTS, "gpt": TOKENS}.get(model, IMAGES), **{name: value})


def test_a_dropout_above_1_is_refused():
    with pytest.raises(UsageError, match="dropout=1.5 must be at least 0 and below 1"):
        importlib.import_module("trainer.models.mlp").build(IMAGES, dropout=1.5)


def test_running_out_of_host_memory_is_told_in_one_line(monkeypatch, capsys):
    monkeypatch.setattr("trainer.cli.main._dispatch", lambda argv: bytes(1 << 60))
    assert main([]) == 1 and capsys.readouterr().err.startswith("error: Out of host memory")
