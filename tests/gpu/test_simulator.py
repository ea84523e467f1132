"""The instrument itself: it counts what happens, and its cards fill up."""

import numpy as np
import pytest
import tensorflow as tf

from tests.gpu import watched

pytestmark = [pytest.mark.gpu, pytest.mark.usefixtures("simulated")]


def test_every_copy_and_launch_is_counted(on_gpus):
    total, counts = on_gpus(watched.copies_of_a_round_trip)
    assert total == pytest.approx(np.cos(np.sin(np.arange(5))).sum())
    route = [("host", "GPU:0"), ("GPU:0", "GPU:1"), ("GPU:1", "host")]
    assert (counts.copies, counts.bytes) == (dict.fromkeys(route, 1), dict.fromkeys(route, 20))
    assert counts.launches == {("GPU:0", "Sin"): 1, ("GPU:1", "Cos"): 1}
    assert counts.waits.total() == 1


def test_each_card_accounts_for_its_own_memory(on_gpus):
    before, held, after = on_gpus(watched.memory_around_a_tensor, 8)
    assert held[1]["current"] - before[1]["current"] == pytest.approx(8 << 20, abs=1024)
    assert after[1]["current"] == pytest.approx(before[1]["current"], abs=1024)
    assert after[1]["peak"] == pytest.approx(held[1]["current"], abs=1024)
    assert before[0] == held[0] == after[0]


def test_a_full_card_refuses_a_tensor(on_gpus):
    with pytest.raises(tf.errors.ResourceExhaustedError, match="OOM when allocating.*GPU:1"):
        on_gpus(watched.memory_around_a_tensor, 16385)
