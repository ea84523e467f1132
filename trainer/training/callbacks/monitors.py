"""Checks the metric that a callback watches. Keras only warns, and trains on without it."""

from collections.abc import Collection, Mapping

from keras.callbacks import Callback, EarlyStopping, ModelCheckpoint, ReduceLROnPlateau

from trainer.base.errors import UsageError, suggest
from trainer.run_folder import directions


def watched_by(callback: Callback) -> str | None:
    saves_best = isinstance(callback, ModelCheckpoint) and callback.save_best_only
    is_watching = saves_best or isinstance(callback, EarlyStopping | ReduceLROnPlateau)
    return callback.monitor if is_watching else None


def check(callback: Callback, logged: Collection[str]) -> None:
    if (name := watched_by(callback)) is None or name in logged:
        return
    hint = suggest(name, logged)
    if name.startswith("val_") and not any(each.startswith("val_") for each in logged):
        hint = "Set --validation_split, and no --eval_every=0, or monitor a training metric."
    raise UsageError(f"{type(callback).__name__} monitors {name!r}, which no epoch gives. {hint}")


def settle_mode(callback: Callback, declared: Mapping[str, str]) -> None:
    """Keras asks a compiled metric which way is better, and a task's metrics are only names."""
    if (name := watched_by(callback)) is None or callback.mode != "auto":
        return
    if not (mode := directions.mode_of(name.removeprefix("val_"), declared)):
        raise UsageError(
            f"{type(callback).__name__} cannot tell whether {name!r} should rise or fall. Give it "
            'mode="max" or mode="min".'
        )
    callback.mode = mode
