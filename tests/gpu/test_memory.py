"""The memory options do what they say. Only a real card's driver can count what a run took."""

from pathlib import Path

import pytest

from tests.support import records, toy
from trainer.devices import nvml

pytestmark = pytest.mark.gpu

PROBES = Path(__file__).with_name("probes.py")
CONTEXT_MB = 1500  # the most that CUDA and its libraries take beside TensorFlow's allocator


def probe(name, **flags):
    return toy(data="plain_data", xla="off", **flags) | {"model": f"{PROBES}:{name}"}


@pytest.fixture
def card():
    return nvml.card(0) or pytest.skip("needs NVML: install the `gpu` extra")


@pytest.fixture
def taken_mb(train, card):
    def measure(**flags):
        return card.free_mb - records(train(probe("watching", **flags)).folder)[-1]["free_mb"]

    return measure


@pytest.mark.hardware
def test_a_run_takes_most_of_the_card_by_default(taken_mb, card):
    assert taken_mb() > 0.7 * card.free_mb


@pytest.mark.hardware
def test_growth_takes_only_what_is_needed(taken_mb):
    assert 0 < taken_mb(gpu_memory_growth=True) < CONTEXT_MB


@pytest.mark.hardware
def test_a_limit_is_taken_and_no_more(taken_mb):
    assert 2048 <= taken_mb(gpu_memory_mb=2048) < 2048 + CONTEXT_MB


@pytest.mark.hardware
def test_a_fraction_is_of_the_whole_card(taken_mb, card):
    assert 0 <= taken_mb(gpu_memory_fraction=0.5) - card.total_mb // 2 < CONTEXT_MB


def test_accumulation_fits_a_batch_that_the_limit_does_not(train):
    flags = probe("wide", batch_size=4096, steps=2, gpu_memory_mb=512)  # 1 GB an activation
    failed = train(flags, exit_code=1)
    assert "Out of memory on GPU:0" in failed.output
    assert "--grad_accum" in failed.output
    peak = train(flags | {"grad_accum": 32}).json("summary.json")["gpu_peak_memory_mb"]["GPU:0"]
    assert 32 < peak <= 512 * 2**20 / 1e6
