"""Chooses each weight's optimizer and rate: by the task's groups, the flags, or else compile()."""

import dataclasses
import functools
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import keras
import tensorflow as tf
from keras.optimizers.schedules import LearningRateSchedule

from trainer.assembly import scheduling
from trainer.base import console, optimizer_internals, user_code
from trainer.base.errors import UsageError
from trainer.config import rules, values
from trainer.config.flag import Trait, having
from trainer.config.rules import COMPILED
from trainer.config.schema import FLAGS, Config
from trainer.engine.model.network import Network
from trainer.engine.optim import compiled_optimizer, guard, keras_optimizer, muon
from trainer.engine.optim.groups import Rule
from trainer.engine.optim.keras_optimizer import KerasOptimizer
from trainer.engine.optim.learning_rates import RateSchedule
from trainer.engine.optim.optimizers import Adam, Momentum
from trainer.task import Group

_OF_ADAM = "adam_beta_1", "adam_beta_2", "adam_epsilon"
RATE_FLAGS = "learning_rate", "lr_schedule", "warmup_steps", "warmup_fraction"


@dataclass(frozen=True)
class Optimization:
    rules: dict[str, Rule]
    schedule: RateSchedule
    clip_norm: float
    words: str  # what it is, and where it came from
    # What flags.cfg holds in place of the config's values. None leaves a flag out.
    flags: Mapping[str, Any] = field(default_factory=dict)
    compiled: str = ""  # the settings that came from compile(), which a resume must keep
    follows_flags: bool = True  # whether any weight has the run's optimizer


class _Made(NamedTuple):
    """What a trial of a user's function shows of the optimizers that it makes."""

    optimizer: keras.Optimizer
    follows: bool  # whether it asks for the scheduled rate at every step
    read_once: bool  # whether it asked for it while it was made


def choose(
    config: Config,
    network: Network,
    assigned: Mapping[str, Group],
    schedule: RateSchedule,
    is_alone: bool = True,
) -> Optimization:
    """For the weights in `assigned`. Unless it `is_alone`, some phase uses the flags."""
    rest = {path: group for path, group in assigned.items() if not group.optimizer}
    if not rest and is_alone:
        for name in ("optimizer", "momentum", "nesterov", *_OF_ADAM):
            rules.refuse_if_given(config, name, "the task gives every variable an optimizer")
    has_compiled = bool(rest) and compiled_optimizer.of(network) is not None
    if rest and config.optimizer == COMPILED and not has_compiled:
        raise UsageError(
            f"--optimizer={COMPILED}: the model was not compiled with an optimizer. Call "
            "`model.compile` in its function, or name another optimizer."
        )
    makers = {path: group.optimizer for path, group in assigned.items() if group.optimizer}
    if has_compiled and rules.leaves_optimizer_open(config):
        chosen = _by_compile(config, network, rest, schedule)
    else:
        chosen = _by_flags(config, network, rest, schedule, has_compiled)
        if function := _function(config):
            makers |= dict.fromkeys(rest, function)
    chosen = _with_functions(config, chosen, assigned, makers)
    return dataclasses.replace(
        chosen, rules={path: chosen.rules[path] for path in assigned}, follows_flags=bool(rest)
    )


def together(phases: Mapping[str, Optimization]) -> Optimization:
    """What the run folder and the opening lines say of all phases. Its rules are only one's."""
    if "" in phases:
        return phases[""]
    main = max(phases.values(), key=lambda each: (bool(each.compiled), each.follows_flags))
    return dataclasses.replace(
        main, words="; ".join(f"{name}: {each.words}" for name, each in phases.items())
    )


def _function(config: Config) -> Callable[..., Any] | None:
    passed = rules.passed_object(config, "optimizer")
    return passed or (
        user_code.load(config.optimizer, "optimizer") if ":" in config.optimizer else None
    )


def _by_flags(
    config: Config,
    network: Network,
    rest: Mapping[str, Group],
    schedule: RateSchedule,
    overrides: bool,
) -> Optimization:
    name, schedule = config.optimizer, scheduling.with_own(config, schedule)
    matrices = muon.hidden_matrices(network) if name == "muon" else {}
    by_name = {"sgd": Momentum(), "momentum": Momentum(config.momentum, config.nesterov)}
    usual = by_name.get(name) or Adam(config.adam_beta_1, config.adam_beta_2, config.adam_epsilon)

    @functools.cache
    def rule(optimizer: Any, rate_scale: float, decay: float) -> Rule:
        return Rule(
            optimizer,
            rate_scale,
            decay,
            decoupled=name in ("adamw", "muon"),
            lazy=name == "lazy_adam",
            takes_rows=name == "lazy_adam" or (name == "sgd" and not decay),
        )

    found = {
        path: rule(matrices.get(path, usual), g.rate_scale, config.weight_decay * g.decay_scale)
        for path, g in rest.items()
    }
    words = f"{name}, {rules.origin(config, 'optimizer')}" + ", not compile()'s" * overrides
    if name == "muon":
        count = len(matrices.keys() & rest.keys())
        words += f" ({console.plural(count, 'variable')}; AdamW for {len(rest) - count})"
    flags = {"learning_rate": None} if schedule.own else {}
    return Optimization(found, schedule, config.clip_norm, words if rest else "", flags)


def _by_compile(
    config: Config, network: Network, rest: Mapping[str, Group], schedule: RateSchedule
) -> Optimization:
    for name in _OF_ADAM:
        if rules.stated(config, name):
            raise UsageError(
                f"--{name} is for the built-in optimizers, and the model was compiled with its "
                "own. Set it there, or add --optimizer=adam."
            )
    _check_loss_scaling(config, network)
    by_path = compiled_optimizer.by_path(network, list(rest))
    rates = {each: compiled_optimizer.rate_of(each) for each in by_path.values()}
    schedule, shares, own = scheduling.beside_compiled(config, schedule, list(rates.values()))
    pace_of = dict(zip(rates, zip(shares, own, strict=True), strict=True))
    decay = config.weight_decay if rules.stated(config, "weight_decay") else None

    @functools.cache
    def rule(optimizer: keras.Optimizer, rate_scale: float, decay_scale: float) -> Rule:
        share, own_rate = pace_of[optimizer]
        steady = schedule.is_steady and not own_rate
        made = compiled_optimizer.rule(optimizer, share * rate_scale, decay, decay_scale, steady)
        return dataclasses.replace(made, own_rate=own_rate)

    found = {}
    for path, group in rest.items():
        decays = optimizer_internals.decays(by_path[path], network.variables[path])
        found[path] = rule(by_path[path], group.rate_scale, group.decay_scale * decays)

    settings = " and ".join(
        f"{compiled_optimizer.in_words(each)} at "
        + (f"{rate:g}" if isinstance(rate, float) else compiled_optimizer.in_words(rate))
        for each, rate in rates.items()
    )
    open_flags = [name for name in having(FLAGS, Trait.COMPILE) if name != "optimizer"]
    stated = [name for name in open_flags if rules.stated(config, name)]
    if schedule.own and "learning_rate" in stated:  # a recipe's, which a Keras schedule displaces
        stated.remove("learning_rate")
    changes = " ".join(f"--{name}={values.spell(getattr(config, name))}" for name in stated)
    clip_norm = config.clip_norm if "clip_norm" in stated else next(iter(rates)).global_clipnorm
    return Optimization(
        found,
        schedule,
        float(clip_norm or 0),
        f"{settings}, from compile()" + f", overridden by {changes}" * bool(changes),
        {"optimizer": COMPILED} | {name: None for name in open_flags if name not in stated},
        compiled=settings,
    )


def _check_loss_scaling(config: Config, network: Network) -> None:
    """The step takes the place of the wrapper that compile() adds for float16."""
    wrapper: Any = compiled_optimizer.of(network)
    subject = "The compiled optimizer is a LossScaleOptimizer"
    if compiled_optimizer.unwrapped(wrapper) is wrapper:
        return
    if config.precision != "mixed_float16":
        if any(layer.compute_dtype == "float16" for layer in network.layers.values()):
            raise UsageError(
                f"{subject}, and the step scales the loss only under --precision=mixed_float16. "
                "Add that flag."
            )
    elif wrapper.dynamic_growth_steps != guard.GROWTH_INTERVAL:
        raise UsageError(
            f"{subject} with its own `dynamic_growth_steps`, and --precision=mixed_float16 doubles "
            f"the scale every {guard.GROWTH_INTERVAL} steps. Remove that argument."
        )
    elif wrapper.initial_scale != config.loss_scale and not rules.stated(config, "loss_scale"):
        raise UsageError(
            f"{subject} with its own `initial_scale`. Give --loss_scale={wrapper.initial_scale:g}."
        )


def _with_functions(
    config: Config,
    chosen: Optimization,
    assigned: Mapping[str, Group],
    makers: Mapping[str, Callable[..., Any]],
) -> Optimization:
    """Adds the rules of the weights whose optimizers a user's function makes."""
    peak, found = chosen.schedule.peak, dict(chosen.rules)
    tried: dict[int, _Made] = {}
    rule_of: dict[int, Rule] = {}
    for path, make in makers.items():
        group = assigned[path]
        if id(group) not in rule_of:
            made = tried[id(make)] = tried.get(id(make)) or _try(make, path, peak)
            decay = config.weight_decay * group.decay_scale
            if decay and keras_optimizer.is_decoupled(made.optimizer):
                make, decay = _decaying(make, decay), 0.0
            if not made.follows and group.rate_scale != 1:
                raise UsageError(
                    f"The optimizer of {path} holds its own rate, so its group's `rate_scale` "
                    "would have no effect. Pass `learning_rate` on to it, or drop the scale."
                )
            rule_of[id(group)] = Rule(KerasOptimizer(make, peak), group.rate_scale, decay)
        found[path] = rule_of[id(group)]

    words = [chosen.words] if chosen.words else []
    if grouped := [make for path, make in makers.items() if assigned[path].optimizer]:
        names = dict.fromkeys(type(tried[id(make)].optimizer).__name__ for make in grouped)
        count = console.plural(len(grouped), "variable")
        words.append(f"{' and '.join(names)} for {count}, from the task")
    chosen = dataclasses.replace(chosen, rules=found, words="; ".join(words))
    if len(makers) == len(assigned) and not any(made.follows for made in tried.values()):
        return _at_their_own_rates(config, chosen, list(tried.values()))
    return chosen


def _at_their_own_rates(config: Config, chosen: Optimization, tried: list[_Made]) -> Optimization:
    """No optimizer follows the schedule, so that only serves to record the first one's rate."""
    idle = RATE_FLAGS[1:] if any(made.read_once for made in tried) else RATE_FLAGS
    reason = (
        "the optimizer holds a schedule of its own, and ignores the `learning_rate` it is given"
    )
    for name in idle:
        if rules.stated(config, name) and getattr(config, name) not in (None, "constant"):
            rules.refuse_if_given(config, name, reason)
            console.warn(f"--{name} has no effect: {reason}.")
    held = optimizer_internals.rate_of(tried[0].optimizer)
    rate = held if isinstance(held, LearningRateSchedule) else lambda step: held()
    own = scheduling.traced(rate, chosen.schedule.steps, "The optimizer's schedule")
    return dataclasses.replace(
        chosen,
        schedule=dataclasses.replace(chosen.schedule, own=own, warmup=0),
        words=f"{chosen.words}, at a rate of its own",
        flags={name: None for name in idle if not rules.stated(config, name)},
    )


def _try(make: Callable[..., Any], path: str, peak: float) -> _Made:
    reads = []

    def rate() -> tf.Tensor:
        reads.append(peak)
        return tf.cast(peak, keras.config.floatx())

    optimizer, subject = make(learning_rate=rate), f"The optimizer of {path}"
    if not isinstance(optimizer, keras.Optimizer):
        raise UsageError(f"{subject} is a {type(optimizer).__name__}. Return a Keras optimizer.")
    keras_optimizer.refuse_step_options(optimizer, subject)
    if isinstance(optimizer_internals.rate_of(optimizer), keras.Variable):
        raise UsageError(
            f"{subject} has a fixed rate, so --learning_rate and its schedule would have no "
            "effect. Pass `learning_rate` on to it, and scale it with Group(rate_scale=...)."
        )
    early = len(reads)
    _ = optimizer.learning_rate
    return _Made(optimizer, follows=len(reads) > early, read_once=bool(early))


def _decaying(make: Callable[..., Any], decay: float) -> Callable[..., Any]:
    return lambda **rate: keras_optimizer.change_decay(make(**rate), lambda own: decay)
