import gc
import resource
from concurrent.futures import ThreadPoolExecutor

import pytest

from trainer.base import garbage


def page_faults_of_deep_calls():
    def descend(depth):
        return depth and descend(depth - 1)

    before = resource.getrusage(resource.RUSAGE_THREAD).ru_minflt
    for _ in range(1000):
        descend(500)
    return resource.getrusage(resource.RUSAGE_THREAD).ru_minflt - before


def test_deep_calls_map_no_memory_anew():
    """A new thread has no outsize frame but the one that it is given."""
    with ThreadPoolExecutor(1) as thread:
        assert thread.submit(garbage.kept_cheap(page_faults_of_deep_calls)).result() < 100


def test_the_caller_gets_its_collector_back_after_an_error_too():
    @garbage.kept_cheap
    def failing():
        raise ValueError(gc.get_threshold()[0])

    usual = gc.get_threshold()
    gc.set_threshold(123)
    with pytest.raises(ValueError, match="50000"):
        failing()
    after = gc.get_threshold()[0]
    gc.set_threshold(*usual)
    assert after == 123
