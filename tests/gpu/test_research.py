"""Masked losses, phases and global sums on GPUs: the CPU's weights, and no wait in a step."""

import pytest

from tests.gpu import checks, watched
from tests.support import toy

pytestmark = pytest.mark.gpu


@pytest.mark.parametrize(
    ("model", "data", "flags"),
    [
        ("compiled_tagger", "token_data", {"towers": 2, "grad_accum": 2}),
        ("phased", "plain_data", {"towers": 2, "strategy": "mirrored"}),
        ("phased", "plain_data", {"towers": 3, "xla": "off"}),
    ],
    ids=str,
)
def test_they_train_as_on_the_cpu_and_the_host_never_waits(on_gpus, subtests, model, data, flags):
    flags = toy(model, data, **flags)
    run = on_gpus(watched.training, flags, cards=flags["towers"])
    assert checks.gap(run.weights, watched.training(flags)) < checks.ROUNDING["float32"]
    assert run.audit["host_waits_per_step"] == 0
    # A phase's loop sends one signal as the whole call ends, which may fall into the count.
    with subtests.test("as the simulator counts"):
        assert all("/repeat/LoopCond" in name for name in checks.simulated(run.step).waits)
