"""Which way a metric is better. A Keras metric says so itself, and the trainer knows its own."""

from collections.abc import Collection, Mapping

# What the default task and the built-in ones report. No other name is interpreted: the accuracy
# of an adversary should fall.
_REPORTED = {
    **dict.fromkeys(("loss", "mae", "rmse", "perplexity", "reconstruction_error"), "min"),
    **dict.fromkeys(("accuracy", "accuracy_tta", "pseudo_likelihood"), "max"),
    **dict.fromkeys(("precision", "recall", "f1", "auc"), "max"),
}


def mode_of(metric: str, declared: Mapping[str, str], outputs: Collection[str] = ()) -> str | None:
    """Returns "max", "min", or None if only the user can say.

    `declared` has the modes that a run has found. Each of the model's `outputs` reports its metrics
    under its own name, as in `age_mae`.
    """
    names = [metric, *(metric.removeprefix(f"{output}_") for output in outputs)]
    return declared.get(metric) or next((_REPORTED[n] for n in names if n in _REPORTED), None)
