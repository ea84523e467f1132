"""Precision, recall, F1 and AUC of a whole split, and the threshold with the best F1."""

import warnings

import numpy as np

_ROUNDING = 2e-15  # Two F1s this close are the same fraction, below ten million examples.


def best_threshold(scores: np.ndarray, positive: np.ndarray) -> float:
    """The cut with the best F1 for `scores >= cut`, half-way between two of the log-odds `scores`.

    Of equally good cuts it takes the one nearest to 0. Scores that cannot be ranked give 0.
    """
    from sklearn.metrics import precision_recall_curve

    if not _can_be_ranked(scores, positive):
        return 0.0
    precision, recall, levels = precision_recall_curve(positive, scores)
    f1 = (2 * precision * recall / np.maximum(precision + recall, _ROUNDING))[:-1]
    below = np.concatenate([levels[:1] - 1, levels[:-1]])
    middle = (below + levels) / 2
    cuts = np.where(middle > below, middle, levels)  # neighbours have no middle
    cuts = cuts[f1 >= f1.max() - _ROUNDING]
    return float(cuts[np.argmin(np.abs(cuts))])


def auc(scores: np.ndarray, positive: np.ndarray) -> float:
    """The chance that a positive outscores a negative, with half for a tie, or else NaN."""
    from sklearn.metrics import roc_auc_score

    return float(roc_auc_score(positive, scores)) if _can_be_ranked(scores, positive) else np.nan


def of_two_classes(scores: np.ndarray, positive: np.ndarray, cut: float) -> dict[str, float]:
    return _of_choices(positive, scores >= cut, "binary") | {"auc": auc(scores, positive)}


def of_many_classes(logits: np.ndarray, labels: np.ndarray) -> dict[str, float]:
    """Unweighted means over the classes that occur or are predicted, each against the rest."""
    log_chances = logits - np.logaddexp.reduce(logits.astype(np.float64), axis=1, keepdims=True)
    areas = [auc(log_chances[:, index], labels == index) for index in np.unique(labels)]
    return _of_choices(labels, logits.argmax(axis=1), "macro") | {"auc": float(np.mean(areas))}


def _of_choices(labels: np.ndarray, chosen: np.ndarray, average: str) -> dict[str, float]:
    from sklearn.metrics import precision_recall_fscore_support

    # With few examples a class, scikit-learn warns that the labels may be a regression's.
    with warnings.catch_warnings(action="ignore", category=UserWarning):
        precision, recall, f1, _ = precision_recall_fscore_support(
            labels, chosen, average=average, zero_division=0
        )
    return {
        "accuracy": float(np.mean(chosen == labels)),
        "precision": float(precision),
        "recall": float(recall),
        "f1": float(f1),
    }


def _can_be_ranked(scores: np.ndarray, positive: np.ndarray) -> bool:
    """Not with one class alone, or from a model that has diverged."""
    return bool(positive.any() and not positive.all() and np.isfinite(scores).all())
