"""Programs train with only their `fit` line changed, to the weights and the history of `fit`."""

import keras
import numpy as np
import pytest

import trainer
from tests.engine.keras_models import assert_close
from tests.in_place.programs import PROGRAMS


@pytest.mark.slow
@pytest.mark.parametrize("program", PROGRAMS, ids=lambda program: program.__name__)
def test_it_equals_fit_on_one_tower_and_on_three(program):
    def trained(fit, **flags):
        keras.utils.set_random_seed(0)
        model, given = program()
        if isinstance(given["x"], np.ndarray | tuple):
            given["batch_size"] = 7
        history = fit(model, epochs=2, shuffle=False, verbose=0, **given, **flags).history
        return sorted(history), [*(history[name] for name in sorted(history)), *model.get_weights()]

    names, wanted = trained(keras.Model.fit)
    for towers in (1, 3):
        own_names, got = trained(trainer.fit, towers=towers, xla="off")
        assert own_names == names
        assert_close(got, wanted)
