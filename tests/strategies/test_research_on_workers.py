"""Phases, global sums and synchronised batch norm between workers."""

import pytest

from tests.support import as_argv, largest_difference, saved_weights, start, toy, trained_weights


@pytest.mark.slow
def test_two_workers_have_the_bits_of_four_towers(tmp_path):
    flags = toy("phased", "plain_data", steps=5, reduce="ordered", xla="off")
    cluster = {"strategy": "multi_worker", "local_workers": 2, "towers": 2, "run_dir": tmp_path}
    process = start(*as_argv(flags | cluster))
    output = process.communicate(timeout=600)[0]
    assert process.returncode == 0, output
    assert largest_difference(saved_weights(tmp_path), trained_weights(**flags, towers=4)) == 0
