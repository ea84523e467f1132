"""The compiled step as StableHLO."""

from typing import Any

import tensorflow as tf

from trainer.assembly.experiment import Experiment
from trainer.base.errors import UsageError


def check_compiled(experiment: Experiment) -> None:
    """Refuses a step that is not one XLA program."""
    level, reason = experiment.xla.level, experiment.xla.reason
    if level == "micro_batch" and not experiment.xla.step_compiles:
        raise UsageError(
            "--dump_hlo needs the step to be one XLA program, and here it is several"
            f"{f' ({reason})' if reason else ''}. Use one device, with no pins and dense gradients."
        )
    if level == "off":
        raise UsageError(
            f"--dump_hlo needs a compiled step, and XLA is off ({reason}). Use --xla=on."
        )


def stablehlo(experiment: Experiment) -> str:
    """One step. Its arguments are the window's tensors, and then every variable that it uses.

    The module's `mhlo.input_output_alias` says which output replaces which variable.
    """
    if experiment.strategy.store:
        experiment.compile()
        loop: Any = getattr(experiment.loop, "longest", experiment.loop)
        return loop.module.text
    check_compiled(experiment)
    window = experiment.inputs.window(experiment.step)[0]._replace(position=None)
    with tf.device(experiment.strategy.home):
        return experiment.loop.step_function.experimental_get_compiler_ir(window, None)(
            stage="stablehlo"
        )
