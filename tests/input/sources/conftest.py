from pathlib import Path

import numpy as np
import pytest
from trainer.input.sources import Request, open_dataset

from trainer.base.errors import UsageError


@pytest.fixture(autouse=True)
def own_cache_and_no_downloads(tmp_path_factory, monkeypatch):
    monkeypatch.setenv("TRAINER_CACHE", str(tmp_path_factory.mktemp("cache")))
    monkeypatch.setenv("TFDS_DATA_DIR", str(tmp_path_factory.mktemp("tfds")))
    monkeypatch.setenv("TRAINER_OFFLINE", "1")
    monkeypatch.setenv("NO_GCE_CHECK", "true")


@pytest.fixture
def real_data():
    folder = Path(__file__).resolve().parents[4] / "shared" / "data"
    if not folder.is_dir():
        pytest.skip("needs ../shared/data beside the checkout")
    return folder


@pytest.fixture
def load():
    return lambda dataset, **flags: open_dataset(Request(str(dataset), **flags))


@pytest.fixture
def refusal(load):
    """Gives the message with which a data set is refused."""

    def message(dataset, **flags):
        with pytest.raises(UsageError) as raised:
            load(dataset, **flags)
        return str(raised.value)

    return message


@pytest.fixture
def every():
    return lambda split: split.take(np.arange(len(split)))
