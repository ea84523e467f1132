import pytest

from tests.gpu.conftest import machine_with
from tests.in_place.test_distribute import beside_keras

pytestmark = pytest.mark.gpu


def test_fit_on_two_cards_trains_and_validates_as_keras_does_on_one():
    job = beside_keras("fit", machine_with(2), towers=2, strategy="mirrored", tf32="off")
    output, _ = job.communicate(timeout=600)
    assert job.returncode == 0 and output.rstrip().endswith("GPU:0"), output
