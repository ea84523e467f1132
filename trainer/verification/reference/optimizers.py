"""Keras's optimizers for some weights, as the task's groups, the flags or compile() choose them."""

from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import keras
import tensorflow as tf

from trainer.base import optimizer_internals, patterns
from trainer.config import rules
from trainer.config.schema import Config
from trainer.task import Group, Phase, Task
from trainer.verification.reference import variants
from trainer.verification.reference.rates import Rates, users_object


class Weight(NamedTuple):
    variable: keras.Variable
    layer: str  # its layer's path
    input_axes: int | None  # if --optimizer=muon takes it for a hidden matrix


class _Own(NamedTuple):
    """One weight's optimizer."""

    optimizer: keras.Optimizer
    added_decay: float = 0.0  # times the weight, added to the gradient
    lazy: bool = False


class Optimizers:
    def __init__(
        self,
        config: Config,
        task: Task,
        weights: Mapping[str, Weight],
        rates: Rates,
        phase: Phase | None,
    ) -> None:
        self.weights, self._config, self._rates = weights, config, rates
        groups, self._clip_norm = _groups(task, weights), config.clip_norm
        if phase:
            self.weights = {p: w for p, w in weights.items() if _trains(phase, p, w)}
            groups = {p: _within(phase, groups.get(p, Group("*"))) for p in self.weights}
        self._compiled = _compiled(task) if rules.leaves_optimizer_open(config) else None
        flags = "learning_rate", "lr_schedule", "weight_decay", "clip_norm"
        is_changed = groups or not rates.is_steady or any(rules.stated(config, f) for f in flags)
        self._own: dict[str, _Own] = {}
        if self._compiled is None or is_changed:
            self._own = {
                p: self._choose(w, groups.get(p, Group("*"))) for p, w in self.weights.items()
            }

    def apply(self, gradients: Mapping[str, tf.Tensor], rows: Mapping[str, tf.Tensor]) -> None:
        """`rows` has those that were looked up, for each table."""
        if self._compiled is not None and not self._own:  # just as `fit` would
            variables = [self.weights[path].variable for path in gradients]
            self._compiled.apply(list(gradients.values()), variables)
            return
        if self._clip_norm:
            squares = sum(float(tf.reduce_sum(tf.square(each))) for each in gradients.values())
            factor = self._clip_norm / max(squares**0.5, self._clip_norm)
            gradients = {path: each * factor for path, each in gradients.items()}
        for path, gradient in gradients.items():
            variable, own = self.weights[path].variable, self._own[path]
            gradient += own.added_decay * variable.value
            if own.lazy and path in rows:
                variants.apply_to_rows(own.optimizer, variable, gradient, rows[path])
            else:
                own.optimizer.apply_gradients([(gradient, variable)])

    def _choose(self, weight: Weight, group: Group) -> _Own:
        config = self._config
        if self._compiled is not None and not group.optimizer:
            return self._like_compiled(self._compiled, weight, group)
        rate, decay = self._rate(weight, group), config.weight_decay * group.decay_scale
        if make := group.optimizer or users_object(config, "optimizer"):
            made = make(learning_rate=rate)
            return (
                _Own(_decaying(made, lambda _: decay))
                if decay and _decays(made)
                else _Own(made, decay)
            )
        if weight.input_axes:
            return _Own(variants.Muon(rate, weight.input_axes, decay))
        adam = config.adam_beta_1, config.adam_beta_2, config.adam_epsilon
        if config.optimizer in ("adamw", "muon"):
            return _Own(keras.optimizers.Adam(rate, *adam, weight_decay=decay))
        if config.optimizer in ("adam", "lazy_adam"):
            return _Own(keras.optimizers.Adam(rate, *adam), decay, config.optimizer == "lazy_adam")
        if config.optimizer == "sgd":
            return _Own(keras.optimizers.SGD(rate), decay)
        kind = keras.optimizers.SGD if self._rates.is_steady else variants.Momentum
        return _Own(kind(rate, float(config.momentum), config.nesterov), decay)

    def _like_compiled(self, compiled: keras.Optimizer, weight: Weight, group: Group) -> _Own:
        config = self._config
        if isinstance(compiled, keras.optimizers.MultiOptimizer):
            compiled = optimizer_internals.chosen_for(compiled, weight.variable)
        if not rules.stated(config, "clip_norm"):
            self._clip_norm = compiled.global_clipnorm or 0.0
        held = optimizer_internals.rate_of(compiled)
        held = float(held.numpy()) if isinstance(held, keras.Variable) else held
        made = optimizer_internals.unbuilt_copy(compiled, self._rate(weight, group, held))
        scale = group.decay_scale * optimizer_internals.decays(compiled, weight.variable)

        def decay(own: float) -> float:
            return scale * (config.weight_decay if rules.stated(config, "weight_decay") else own)

        return _Own(_decaying(made, decay)) if _decays(made) else _Own(made, decay(0.0))

    def _rate(self, weight: Weight, group: Group, compiled: Any = None) -> Callable[[], tf.Tensor]:
        dtype = weight.variable.dtype
        return lambda: tf.constant(self._rates.now(compiled) * group.rate_scale, dtype)


def _compiled(task: Task) -> keras.Optimizer | None:
    """Without the wrapper that scales the loss, which the loop does."""
    optimizer = getattr(task.model, "optimizer", None)
    is_wrapped = isinstance(optimizer, keras.optimizers.LossScaleOptimizer)
    found = getattr(optimizer, "inner_optimizer", None) if is_wrapped else optimizer
    return found if getattr(task.model, "compiled", False) else None


def _groups(task: Task, weights: Mapping[str, Weight]) -> dict[str, Group]:
    """Of the weights that are in one."""
    found: dict[str, Group] = {}
    for group in task.groups():
        match, left = group.match, {p: w for p, w in weights.items() if p not in found}
        if callable(match):
            paths = [path for path, weight in left.items() if match(weight.variable)]
        else:
            paths = [path for path in left if patterns.matches_within(match, path)]
            paths = paths or [p for p, w in left.items() if patterns.matches_within(match, w.layer)]
        found |= dict.fromkeys(paths, group)
    return found


def _trains(phase: Phase, path: str, weight: Weight) -> bool:
    def names(item: Any) -> bool:
        if isinstance(item, str):
            return any(patterns.matches_within(item, name) for name in (path, weight.layer))
        variables = item.trainable_weights if isinstance(item, keras.Layer) else [item]
        return any(variable is weight.variable for variable in variables)

    items = phase.variables
    return any(map(names, items if isinstance(items, list | tuple) else [items]))


def _within(phase: Phase, group: Group) -> Group:
    optimizer, scale = group.optimizer or phase.optimizer, group.rate_scale * phase.rate_scale
    return Group(group.match, optimizer, scale, group.decay_scale)


def _decays(optimizer: keras.Optimizer) -> bool:
    always = isinstance(optimizer, keras.optimizers.ScheduleFreeAdamW)
    return always or optimizer.weight_decay is not None


def _decaying(optimizer: keras.Optimizer, decay: Callable[[float], float]) -> keras.Optimizer:
    optimizer.weight_decay = decay(optimizer.weight_decay or 0.0)
    if isinstance(optimizer, keras.optimizers.Muon):
        optimizer.adam_weight_decay = decay(optimizer.adam_weight_decay or 0.0)
    return optimizer
