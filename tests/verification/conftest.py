from pathlib import Path

import pytest

from tests import toys
from tests.support import TOYS, as_argv
from trainer.cli.main import main

CASES = Path(__file__).with_name("cases.py")


@pytest.fixture
def case():
    """The flags for a model and data that are named in tests/toys.py or in cases.py."""

    def flags_of(model, data="plain_data", **flags):
        model, data = (f"{TOYS if hasattr(toys, n) else CASES}:{n}" for n in (model, data))
        return {"model": model, "dataset": data, "batch_size": 13, "steps": 3} | flags

    return flags_of


@pytest.fixture
def verify(capsys):
    def run(**flags):
        return main(["verify", *as_argv(flags)]), capsys.readouterr().out

    return run
