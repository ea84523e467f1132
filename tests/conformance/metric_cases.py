"""A small use of each Keras metric: the kind of labels and predictions, and how it is made."""

import functools

import keras
import numpy as np
from keras import metrics as k

LENGTH, CLASSES = 4, 3


def pairs(count, seed):
    """Labels and predictions, by kind. The kinds that start with `row` have no positions."""
    random, shape = np.random.default_rng(seed), (count, LENGTH, CLASSES)
    classes, bits = random.integers(0, CLASSES, shape[:2]), random.integers(0, 2, shape)
    one_hot, positive = np.eye(CLASSES)[classes], random.uniform(0.5, 2, shape)
    scores = random.random(shape) + 0.3 * one_hot
    scores /= scores.sum(-1, keepdims=True)
    made = {
        "classes": (classes, scores),
        "guesses": (classes[..., None], scores.argmax(-1)[..., None].astype(float)),
        "one_hot": (one_hot, scores),
        "bits": (bits[..., :1].astype(float), (0.7 * random.random(shape) + 0.3 * bits)[..., :1]),
        "positive": (positive, positive * random.uniform(0.6, 1.4, shape)),
    }
    made |= {
        f"row_{kind}": (made[kind][0][:, 0], made[kind][1][:, 0])
        for kind in ("one_hot", "positive")
    }
    return keras.tree.map_structure(lambda a: a.astype("float32") if a.dtype == float else a, made)


def case(kind, metric, *args, **kwargs):
    return kind, functools.partial(metric, *args, **kwargs)


def _all(kind, *metrics, **kwargs):
    return {metric.__name__: case(kind, metric, **kwargs) for metric in metrics}


MATCHING = {
    "Accuracy": case("guesses", k.Accuracy),
    **_all("bits", k.BinaryAccuracy, k.BinaryCrossentropy, k.BinaryIoU, k.Hinge, k.SquaredHinge),
    **_all("bits", k.AUC, k.Precision, k.Recall),
    **_all("bits", k.FalseNegatives, k.FalsePositives, k.TrueNegatives, k.TruePositives),
    "AUC_multi_label": case("row_one_hot", k.AUC, 20, "PR", multi_label=True),
    "Precision_thresholds": case("bits", k.Precision, [0.3, 0.6]),
    "Recall_top_k": case("row_one_hot", k.Recall, top_k=2, class_id=1),
    "PrecisionAtRecall": case("bits", k.PrecisionAtRecall, 0.8),
    "RecallAtPrecision": case("bits", k.RecallAtPrecision, 0.7),
    "SensitivityAtSpecificity": case("bits", k.SensitivityAtSpecificity, 0.7),
    "SpecificityAtSensitivity": case("bits", k.SpecificityAtSensitivity, 0.8),
    **_all("one_hot", k.CategoricalAccuracy, k.CategoricalCrossentropy, k.CategoricalHinge),
    "KLDivergence": case("one_hot", k.KLDivergence),
    "TopKCategoricalAccuracy": case("one_hot", k.TopKCategoricalAccuracy, 2),
    **_all("classes", k.SparseCategoricalAccuracy, k.SparseCategoricalCrossentropy),
    "SparseCategoricalCrossentropy_ignoring": case(
        "classes", k.SparseCategoricalCrossentropy, ignore_class=0
    ),
    "SparseTopKCategoricalAccuracy": case("classes", k.SparseTopKCategoricalAccuracy, 2),
    "F1Score": case("row_one_hot", k.F1Score),
    "FBetaScore": case("row_one_hot", k.FBetaScore, "weighted", 2.0, 0.4),
    "IoU": case("guesses", k.IoU, CLASSES, [0, 2]),
    "MeanIoU": case("classes", k.MeanIoU, CLASSES, sparse_y_pred=False),
    "MeanIoU_ignoring": case("guesses", k.MeanIoU, CLASSES, ignore_class=1),
    "OneHotIoU": case("one_hot", k.OneHotIoU, CLASSES, [1]),
    "OneHotMeanIoU": case("one_hot", k.OneHotMeanIoU, CLASSES),
    **_all("positive", k.ConcordanceCorrelation, k.PearsonCorrelation, k.CosineSimilarity),
    **_all("positive", k.LogCoshError, k.MeanAbsoluteError, k.MeanAbsolutePercentageError),
    **_all("positive", k.MeanSquaredError, k.MeanSquaredLogarithmicError, k.Poisson),
    "RootMeanSquaredError": case("positive", k.RootMeanSquaredError),
    "MeanMetricWrapper": case("positive", k.MeanMetricWrapper, keras.losses.huber),
    "R2Score": case("row_positive", k.R2Score),
    "R2Score_adjusted": case("row_positive", k.R2Score, num_regressors=2),
    "R2Score_by_variance": case("row_positive", k.R2Score, "variance_weighted_average"),
}
OF_VALUES = {"Mean": k.Mean, "Sum": k.Sum}  # they take no labels, so a layer updates them
