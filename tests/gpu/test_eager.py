"""--eager on GPUs, whose all-reduce cannot run one op at a time."""

import pytest

from tests.support import largest_difference, toy, trained_weights

pytestmark = pytest.mark.gpu


@pytest.mark.parametrize("strategy", ["replicated", "mirrored"])
def test_it_has_the_weights_of_the_traced_step_on_a_cpu(train, strategy):
    flags = toy(steps=3, towers=2, strategy=strategy)
    run = train(flags | {"eager": True}, cards=2)
    assert "summed by nccl" in run.output
    assert largest_difference(run.weights(), trained_weights(**flags, xla="off")) < 1e-4
