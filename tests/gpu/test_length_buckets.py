"""Steps of different lengths follow each other with no wait for a GPU."""

import pytest

from tests.gpu import watched
from tests.sequence_toys import flags
from tests.support import largest_difference, trained_weights

pytestmark = pytest.mark.gpu


@pytest.mark.parametrize(
    "way", [{"towers": 1, "xla": "on"}, {"towers": 2, "input": "feed"}], ids=str
)
def test_no_step_waits(on_gpus, way):
    run = on_gpus(watched.training, flags(seed=1, **way), cards=way["towers"])
    assert run.audit["host_waits_per_step"] == 0
    assert not (run.step and run.step.waits)
    on_cpus = trained_weights(**flags(seed=1, steps=watched.STEPS))
    assert largest_difference(run.weights, on_cpus) < 1e-4
