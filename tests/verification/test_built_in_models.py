"""Every built-in model passes `verify` under every strategy, workers included."""

import re

import numpy as np
import pytest

from tests.support import TOYS
from trainer.config.layers import BUILT_IN_MODELS

pytestmark = pytest.mark.slow
SMALL = {
    "cifar_cnn": {},
    "cifar_fast": {"model_args": "widths=[4,8]"},
    "gpt": {"model_args": "layers=1,heads=2,width=8,dropout=0.1", "context": 8},
    "mlp": {"model_args": "hidden=8"},
    "rbm": {"model_args": "hidden=8"},
    "text_classifier": {"model_args": "buckets=50,max_words=6,hidden=8"},
}

# The other ways differ by the kind of data and of gradient, which these share with `mlp`.
LIKE_MLP = ("cifar_cnn", "cifar_fast", "rbm")
BY_MODEL = "resume,mirrored,sharded,pipeline,remat,xla,keras"


def write_texts(path):
    random, lines = np.random.default_rng(0), ["text,label"]
    for row in range(80):
        words = [*random.choice(list("abcdefgh"), 3), ("bad", "good")[row % 2]]
        lines.append(f"{' '.join(words)} n{row},{('no', 'yes')[row % 2]}")
    path.write_text("\n".join(lines))
    return path


@pytest.mark.parametrize("model", BUILT_IN_MODELS)
def test_it_passes_every_way(verify, tmp_path, model):
    is_text = model == "text_classifier"
    data = write_texts(tmp_path / "texts.csv") if is_text else f"{TOYS}:image_data"
    data = write_texts(tmp_path / "corpus.txt") if model == "gpt" else data
    only, ways = ({"only": BY_MODEL}, 7) if model in LIKE_MLP else ({}, 14)
    code, output = verify(model=model, dataset=data, batch_size=8, steps=2, **SMALL[model], **only)
    print(output)
    skipped = re.findall(r"(?m)^(\w+) .* skipped: ", output)
    assert skipped == ["pipeline", "remat"] * (model == "rbm")  # which is a single layer
    assert code == 0 and f"OK: the same weights in {ways - len(skipped)} of {ways} ways" in output
    assert ("leaves out threshold/log_odds" in output) == is_text


def test_evaluations_that_set_weights_do_not_disturb_the_workers(verify, case):
    """An epoch ends at the second step, where a run would evaluate."""
    code, output = verify(only="multi_worker", **case("calibrating", batch_size=52))
    assert code == 0 and "the last step leaves out logits/bias" in output, output
