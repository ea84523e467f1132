import keras
import numpy as np
import pytest

import trainer
from tests import toys
from tests.support import toy

pytestmark = pytest.mark.gpu


def predictions(run_dir):
    """A callback's, from weights on the host, and then the loaded model's, with its device."""
    inputs, seen = np.ones((2, 6)), []
    asks = keras.callbacks.LambdaCallback(
        on_train_end=lambda logs: seen.append(asks.model.predict(inputs, verbose=0).tolist())
    )
    flags = toy(data="plain_data", variable_device="CPU:0", run_dir=run_dir)
    trainer.train(trainer.Config(**flags | {"model": toys.plain}), callbacks=[asks])
    model = trainer.load(run_dir)
    return seen[0], model.predict(inputs, verbose=0).tolist(), model.weights[0].value.device


def test_keras_s_own_predict_works_in_a_callback_and_on_a_loaded_model(on_gpus, tmp_path):
    during, after, device = on_gpus(predictions, str(tmp_path / "run"))
    np.testing.assert_allclose(during, after, atol=1e-5)
    assert device.endswith("GPU:0")
