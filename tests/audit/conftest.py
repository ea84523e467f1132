import pytest
from trainer.input.loading import open_data

from tests.support import toy
from trainer import Config
from trainer.assembly.experiment import open_experiment
from trainer.audit import kernels, result, stand_ins


@pytest.fixture(scope="session")
def measure():
    """The audit of a toy as TensorFlow places it."""

    def audit(model="plain", data="plain_data", **flags):
        with open_experiment(Config(**_flags(model, data, flags))) as experiment:
            return result.audit(experiment)

    return audit


@pytest.fixture(scope="session")
def predict():
    """The audit of a toy, predicted for GPUs."""
    if not kernels.knows_gpus():
        pytest.skip("needs a TensorFlow that is built with CUDA")

    def audit(model="plain", data="plain_data", **flags):
        config = Config(**_flags(model, data, flags))
        with stand_ins.open_for_gpus(*open_data(config)) as (experiment, notes):
            return result.audit(experiment, notes=notes)

    return audit


def _flags(model, data, flags):
    named = {key: name for key, name in (("model", model), ("dataset", data)) if ":" in name}
    return toy(model, data, **{"xla": "off"} | flags) | named
