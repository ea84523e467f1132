"""The figures and the threshold, against counting every example, pair and cut."""

from fractions import Fraction

import numpy as np
import pytest
from scipy.special import softmax
from trainer.models.text import scores


def counted(called, actual):
    right, calls, cases = (int(mask.sum()) for mask in (called & actual, called, actual))
    return {
        "precision": Fraction(right, calls or 1),
        "recall": Fraction(right, cases or 1),
        "f1": Fraction(2 * right, calls + cases),
    }


def share_of_pairs_in_order(values, positive):
    return np.mean((np.sign(values[positive, None] - values[~positive]) + 1) / 2, dtype=float)


@pytest.mark.parametrize("seed", range(12))
def test_two_classes_agree_with_counting_and_no_cut_is_better(seed):
    random = np.random.default_rng(seed)
    positive = np.r_[True, False, random.random(60) < 0.2]
    log_odds = (random.normal(size=62) + positive).round(seed % 3).astype(np.float32)  # with ties
    cut = scores.best_threshold(log_odds, positive)
    called = log_odds >= cut
    assert scores.of_two_classes(log_odds, positive, cut) == pytest.approx(
        {
            "accuracy": np.mean(called == positive),
            **counted(called, positive),
            "f1": max(counted(log_odds >= c, positive)["f1"] for c in log_odds),
            "auc": share_of_pairs_in_order(log_odds, positive),
        }
    )


def test_of_cuts_whose_f1_is_the_same_fraction_the_one_nearest_to_zero_wins():
    random, tied = np.random.default_rng(0), 0
    for _ in range(300):
        positive = random.permutation(np.r_[True, False, random.random(12) < 0.4])
        log_odds = np.arange(14, dtype=np.float32) - random.integers(14) + 0.25
        f1 = {float(c) - 0.5: counted(log_odds >= c, positive)["f1"] for c in log_odds}
        best = [cut for cut in f1 if f1[cut] == max(f1.values())]
        assert scores.best_threshold(log_odds, positive) == min(best, key=abs)
        tied += len(best) > 1
    assert tied > 10


@pytest.mark.parametrize("bad", [np.nan, np.inf])
def test_a_model_that_has_diverged_gets_even_odds_and_no_auc(bad):
    log_odds, positive = np.float32([-1, bad, 2]), np.array([False, True, True])
    assert scores.best_threshold(log_odds, positive) == 0
    assert np.isnan(scores.of_two_classes(log_odds, positive, 0)["auc"])


def test_the_cut_lies_between_the_classes_even_when_they_are_neighbouring_floats():
    positive = np.array([False, True])
    assert scores.best_threshold(np.float32([1, 4]), positive) == 2.5
    near = np.float32([1, np.nextafter(np.float32(1), np.float32(2))])
    assert list(near >= scores.best_threshold(near, positive)) == [False, True]


def test_one_class_gives_even_odds_and_no_auc():
    log_odds, positive = np.float32([-1, -2]), np.zeros(2, bool)
    assert scores.best_threshold(log_odds, positive) == 0
    figures = scores.of_two_classes(log_odds, positive, 0)
    assert np.isnan(figures["auc"])
    assert (figures["accuracy"], figures["f1"]) == (1, 0)


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("classes", [3, 4, 70])  # of 70, some never occur and some are never chosen
def test_many_classes_give_unweighted_means(classes):
    random = np.random.default_rng(classes)
    labels = random.integers(classes, size=80)
    logits = random.normal(size=(80, classes)) + np.eye(classes)[labels]
    chosen, chances = logits.argmax(1), softmax(logits, 1)
    each = [counted(chosen == c, labels == c) for c in {*labels, *chosen}]
    assert scores.of_many_classes(logits, labels) == pytest.approx(
        {
            "accuracy": np.mean(chosen == labels),
            **{name: sum(figures[name] for figures in each) / len(each) for name in each[0]},
            "auc": np.mean(
                [share_of_pairs_in_order(chances[:, c], labels == c) for c in {*labels}]
            ),
        }
    )
