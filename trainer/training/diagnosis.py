"""Puts the cause of a step that is not finite into words, with the remedy that fits it."""

from typing import NamedTuple

from trainer.engine.debug.non_finite import Cause, Kind

LOWER_THE_RATE = "Lower --learning_rate, or set --clip_norm or --warmup_steps."
_GROWN = 1e6  # no healthy activation is this large
_LOGARITHM = "Keep its argument above 0, as with log(x + 1e-7), or work from logits."
_ROOT = "Keep its argument above 0, as with sqrt(maximum(x, 1e-12))."
_DIVISION = "Keep the divisor from 0: add a small number to it, or use divide_no_nan."
_ARC = "Clip its argument to just inside the range where it is defined."
_BY_OP = {
    **dict.fromkeys(("Log", "Log1p", "Xlogy"), _LOGARITHM),
    **dict.fromkeys(("Sqrt", "Rsqrt"), _ROOT),
    **dict.fromkeys(("RealDiv", "Div", "Reciprocal", "FloorMod"), _DIVISION),
    **dict.fromkeys(("Acos", "Asin", "Acosh", "Atanh", "Erfinv"), _ARC),
    **dict.fromkeys(("Exp", "Expm1"), "Bound its argument, or use logsumexp or softplus."),
    "Pow": "Keep its base above 0.",
    "Mean": "It may be the mean of no values: divide a sum with divide_no_nan.",
}


class Setting(NamedTuple):
    """What the words need to know of the run."""

    step: int
    numbers_examples: bool  # a generator's have no numbers
    spoilt_by: dict[str, int | None]  # for each weight that was not finite, the step, if known


def in_words(cause: Cause, setting: Setting) -> str:
    if cause.kind is Kind.WEIGHT:
        return _of_weight(cause, setting)
    rows = _rows(cause, setting)
    if cause.kind is Kind.DATA:
        return (
            f"The cause is in the data: the {cause.name} have {cause.value}{rows}. Fill in or drop "
            "such values."
        )
    if cause.kind is Kind.ROW_STATE:
        return (
            f"The row state {cause.name!r} has {cause.value}{rows}. Check what the task keeps "
            "there."
        )
    location = cause.location
    part = "the input's preparation" if location.in_input else "the task or the loss"
    where = (
        f"the layer {location.layer}" if location.layer else part
    ) + f" ({location.line})" * bool(location.line)
    if cause.gradient_of:
        what = f"backward pass: the gradient of {cause.gradient_of} in {where}"
    else:
        what = f"forward pass: {cause.name.replace('_EagerConst', 'a constant')} in {where}"
    large = f" from values up to {cause.largest:.3g}" * bool(cause.largest > 50)
    return f"It began in the {what} gave {cause.value}{large}{rows}. {_remedy(cause, setting)}"


def _remedy(cause: Cause, setting: Setting) -> str:
    if cause.kind is Kind.MASK or cause.of_mask:
        return (
            "A mask's infinities were not all taken out, as when a whole row or the label's own "
            "class is masked, or they are multiplied by 0. Mask with a large finite number."
        )
    if not cause.in_loss and not cause.gradient_of:
        return (
            "The loss leaves that value out, as `where` does, but its gradient is still computed. "
            "Make the op's argument safe first: f(where(ok, x, 1))."
        )
    own = _BY_OP.get(cause.gradient_of or cause.name)
    if cause.dtype == "float16" and not own:
        return (
            'float16 ends at 65,504. Give that layer dtype="float32", or use '
            "--precision=mixed_bfloat16."
        )
    if cause.largest > _GROWN and not own:
        if setting.step == 1:
            return "The values are too large from the start: scale the data, or the first weights."
        return f"The values have grown too large. {LOWER_THE_RATE}"
    hidden = " A `where` after the op does not guard its gradient." * bool(cause.gradient_of)
    return (own or "Run with --eager to look at its arguments.") + hidden


def _of_weight(cause: Cause, setting: Setting) -> str:
    step = setting.spoilt_by.get(cause.name, setting.step)
    if step == 0:
        return (
            f"The weight {cause.name} has {cause.value} from the start. Check its initialiser, "
            "--init_from, and the data that it was adapted to."
        )
    when = "an earlier step" if step is None else f"step {step}"
    return f"The update of {when} left {cause.value} in the weight {cause.name}. {LOWER_THE_RATE}"


def _rows(cause: Cause, setting: Setting) -> str:
    facts = []
    if cause.row is not None:
        facts.append(f"at row {cause.row} of the batch")
        facts += [f"which is training example {cause.example}"] * setting.numbers_examples
    return " " + ", ".join(facts) if facts else ""
