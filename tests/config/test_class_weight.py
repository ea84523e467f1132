import numpy as np
import pytest

from trainer import Config, UsageError
from trainer.config import flagfile


@pytest.mark.parametrize(
    ("given", "weights"),
    [
        ("0=1,1=5", {"0": 1.0, "1": 5.0}),
        ("not spam = 0.5, T-shirt/top=0", {"not spam": 0.5, "T-shirt/top": 0.0}),
        ("<=50K=1,>50K=3e0", {"<=50K": 1.0, ">50K": 3.0}),
        ({0: 1, np.int64(1): np.float32(2.5)}, {"0": 1.0, "1": 2.5}),
        ({"salt, pepper": 2, "no #1": 1e-9}, {"salt, pepper": 2.0, "no #1": 1e-9}),
    ],
)
def test_class_weights_survive_a_flagfile(given, weights, tmp_path):
    config = Config(class_weight=given)
    (tmp_path / "flags.cfg").write_text(flagfile.text(config))
    assert config.class_weight == Config(config=tmp_path).class_weight == weights
    with pytest.raises(TypeError):
        config.class_weight["0"] = 2


@pytest.mark.parametrize(
    "given",
    [
        "5",
        "1,5",
        "=1",
        "0=x,1=2",
        "0=-1",
        "0=nan",
        "0=inf",
        "0=1,0=2",
        {0: 1, "0": 2},
        {0.5: 1},
        [1],
    ],
)
def test_bad_class_weights_are_refused(given):
    with pytest.raises(UsageError, match="--class_weight"):
        Config(class_weight=given)
