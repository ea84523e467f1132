"""Which of an example's named features are the inputs, and which is the label."""

from collections.abc import Callable, Collection

from trainer.base.errors import UsageError

from . import naming
from .request import Layout, Request, listed, notify


def choose(
    names: Collection[str],
    is_picture: Callable[[str], bool],
    where: object,
    request: Request,
    like: Layout | None,
) -> tuple[list[str], str | None]:
    """Unless they are named, the inputs are the pictures, or else all but the identifiers.

    `like` is None for training data, and empty if that was in another format.
    """
    trained = like or {}
    if request.label_column and not request.unlabelled and like is None:
        label: str | None = naming.find(request.label_column, names, "--label_column", where)
    else:
        known = [name for name in (request.label_column, trained.get("label")) if name in names]
        free = [name for name in names if name not in trained.get("columns", ())]
        label = known[0] if known else naming.obvious(free, naming.LABEL_NAMES)
    if label is None and like is None and not request.unlabelled:
        raise UsageError(
            f"{where} has {listed(names)}. Name the labels with --label_column, or pass "
            "--label_column=none."
        )
    if request.unlabelled and label in request.input_columns:
        label = None
    others = [name for name in names if name != label]
    if wanted := request.input_columns or trained.get("columns"):
        inputs = [naming.find(name, others, "--input_columns", where) for name in wanted]
    else:
        inputs = [name for name in others if naming.key(name) not in naming.ID_NAMES]
        inputs = [*filter(is_picture, inputs)] or inputs
        if not inputs:
            raise UsageError(f"{where} has only {listed(names)}. Name --input_columns.")
        if unused := [name for name in others if name not in inputs]:
            notify(f"the inputs are {listed(inputs)}; not used: {listed(unused)}.")
    return inputs, None if request.unlabelled else label
