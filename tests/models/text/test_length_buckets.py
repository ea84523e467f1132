"""--length_buckets cuts the embeddings that pad their texts, and the other kinds refuse it."""

import numpy as np
import pytest
import tensorflow as tf
from trainer.models.text.layers import BagOfWords

import trainer
from tests.support import largest_difference, trained_weights
from trainer import Config, UsageError


def test_a_text_s_vector_is_the_same_at_any_length_even_below_the_n_grams():
    bag, ids = BagOfWords(rows=50, dim=3, ngrams=3, power=0.5), np.array([[7, 0, 0, 0], [0] * 4])
    whole = bag(ids).numpy()
    any_length = tf.function(bag, input_signature=[tf.TensorSpec([None, None], tf.int64)])
    for length in (1, 2, 3):
        assert np.array_equal(any_length(ids[:, :length]), whole)


@pytest.mark.parametrize("tuned", [False, pytest.param(True, marks=pytest.mark.slow)])
def test_buckets_that_cut_only_padding_leave_the_weights_as_they_are(flags, glove, tuned):
    # One bucket holds every text, and each step sees all of them, so the order does not matter.
    flags = flags | {"model_args": f"buckets=99,max_words=16,dropout=0,fine_tune={tuned}"}
    flags |= {"embeddings": str(glove)} if tuned else {}
    flags |= {"batch_size": 240, "steps": 3, "validation_split": 0, "test_split": 0}
    flags |= {"optimizer": "sgd", "learning_rate": 0.5}
    cut = trained_weights(**flags, length_buckets="8,16")
    assert largest_difference(cut, trained_weights(**flags)) < 1e-6


@pytest.mark.parametrize(
    ("source", "tuned"), [("glove", False), ("saved_model", False), ("saved_model", True)]
)
def test_kinds_with_no_padding_refuse_it(flags, source, tuned, request, tmp_path):
    own = {"embeddings": str(request.getfixturevalue(source)), "model_args": f"fine_tune={tuned}"}
    with pytest.raises(UsageError, match=r"--length_buckets would have no effect: .* padding"):
        trainer.train(Config(**flags, **own, length_buckets="4,8", run_dir=tmp_path))
