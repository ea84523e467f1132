"""What happens to a step that is not finite: the loss scale falls, or the run ends."""

from collections.abc import Callable, Sequence

import numpy as np
import tensorflow as tf

from trainer.config.schema import Config
from trainer.engine.store import Store
from trainer.errors import RunError

GROWTH_INTERVAL = 2000  # finite steps in a row, after which the loss scale doubles
_LARGEST_SCALE = 2.0**24


class Guard:
    """The first fault is kept on the device and read after the call, so no step waits for it."""

    def __init__(self, store: Store, config: Config, device: str, checked: Sequence[str]) -> None:
        self._checked, self._store = checked, store
        self.scaling = config.precision == "mixed_float16"
        with tf.device(device):
            # The faulty step, or 0, then its loss and each gradient's magnitude.
            self.fault = tf.Variable(np.zeros(len(checked) + 2), trainable=False, name="loop/fault")
        if self.scaling:
            self.scale = store.add("loop/loss_scale", np.float32(config.loss_scale), device)
            self.streak = store.add("loop/finite_streak", np.int64(0), device)
            self.skipped = store.add("loop/skipped_steps", np.int64(0), device)

    def apply_if_finite(
        self, apply: Callable[[], None], step: tf.Tensor, checks: tf.Tensor
    ) -> None:
        """`checks` has the loss and each gradient's magnitude, from the sums of all shards."""
        finite = tf.math.is_finite(tf.reduce_sum(checks))
        if self.scaling:
            # A branch would make the host wait for the verdict, so the update is taken back.
            kept = [v for copies in self._store.copies.values() for v in copies]
            before = [variable.read_value() for variable in kept]
            apply()
            for variable, value in zip(kept, before, strict=True):
                with tf.device(variable.device):
                    variable.assign(tf.where(finite, variable, value))
            failed = ~finite & (self.scale <= 1)  # no lower scale is left to try
            self._rescale(finite)
        else:
            # A fault ends the run before anything is saved, so the step needs no branch.
            apply()
            failed = ~finite
        record = tf.concat([[tf.cast(step + 1, tf.float64)], checks], 0)
        self.fault.assign(tf.where(failed & (self.fault[0] == 0), record, self.fault))

    def _rescale(self, finite: tf.Tensor) -> None:
        streak = tf.where(finite, self.streak + 1, tf.zeros((), tf.int64))
        factor = tf.where(finite, tf.where(streak >= GROWTH_INTERVAL, 2.0, 1.0), 0.5)
        self.scale.assign(tf.clip_by_value(self.scale * factor, 1.0, _LARGEST_SCALE))
        self.streak.assign(streak % GROWTH_INTERVAL)
        self.skipped.assign_add(tf.cast(~finite, tf.int64))

    def raise_on(self, fault: np.ndarray) -> None:
        step, loss, *norms = fault
        if not step:
            return
        bad = [
            name for name, norm in zip(self._checked, norms, strict=True) if not np.isfinite(norm)
        ]
        causes = [] if np.isfinite(loss) else [f"the loss is {loss}"]
        if bad:
            others = f" (and of {len(bad) - 1} more)" if len(bad) > 1 else ""
            causes.append(f"the gradient of {bad[0]}{others} is not finite")
        raise RunError(
            f"Step {int(step)}: {' and '.join(causes)}. Lower --learning_rate, set --clip_norm, "
            "or check the data and the loss."
        )
