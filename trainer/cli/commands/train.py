"""`train`: the default command, and `trainer.train` from Python."""

import contextlib
import functools
import logging
import os
import shlex
from collections.abc import Iterator, Sequence
from typing import Any

from trainer.base import console
from trainer.base.errors import Interrupted
from trainer.cli.command import Command, Invocation
from trainer.cluster import discovery, local
from trainer.config import flagfile, values
from trainer.config.schema import FLAGS, Config
from trainer.devices.layout import Layout
from trainer.devices.startup import load_tensorflow


def train(config: Config, *, callbacks: Sequence[Any] = ()) -> dict[str, Any]:
    """Trains as `python -m trainer` does with the same flags, and writes the same run folder.

    If `config.run_dir` already holds this experiment, the run resumes from its newest checkpoint.
    Call it before any other TensorFlow op if the run needs more than the default devices, threads
    or GPU memory, as TensorFlow fixes those at its first op.

    Args:
        config: The model, the data and every other flag of the run.
        callbacks: Keras callbacks, which run after those of `Task.callbacks`. The run folder does
            not hold their code, so give them again to resume.

    Returns:
        What summary.json holds, such as `status`, `step` and the test metrics under `eval`, and
        the run folder's path under `run_dir`.

    Raises:
        UsageError: The config, the model or the data has a mistake.
        RunError: The run failed. Its earlier checkpoints are kept.
        KeyboardInterrupt: SIGTERM or Ctrl-C came, and the run has been saved.
    """
    summary, signal = _train(config, callbacks=callbacks)
    if signal:
        console.say(
            f"Saved step {summary['step']:,}. To resume, train again with "
            f"run_dir={summary['run_dir']!r}."
        )
        raise Interrupted(signal)
    return summary


def _train(
    config: Config, only_run: bool = False, callbacks: Sequence[Any] = ()
) -> tuple[dict[str, Any], int]:
    from trainer.input.loading import open_data

    # A user's data function may start TensorFlow's runtime, which must have its devices by then.
    take_devices = functools.cache(functools.partial(_take_devices, config, only_run))

    def before_first_op() -> None:
        from trainer.cluster import server

        take_devices()
        if discovery.is_wanted(config):
            server.start_early(discovery.find(config))

    config, data = open_data(config, before_first_op)  # first, so bad data is told without a wait
    load_tensorflow(verbose=config.log_device_placement)
    from trainer.audit import exhaustion
    from trainer.base import internals
    from trainer.training import display, session

    layout = take_devices()
    with (
        contextlib.nullcontext() if config.log_device_placement else _without_notices(),
        internals.global_seed_kept(),  # or it would seed the pipeline that is made for a resume
        exhaustion.advised(config, data, layout),
    ):
        summary, signal = session.run(config, data, layout, callbacks)
    if not signal:
        display.result(summary)
    return summary, signal


def _take_devices(config: Config, only_run: bool) -> Layout:
    """Plans the run's devices, and has TensorFlow make them."""
    from trainer.assembly import threads
    from trainer.devices import cards, setup

    setup.take_share_of_gpus(config, *discovery.card_sharers(config, len(cards.visible())))
    layout = setup.plan(config)
    setup.check_tf32(config, layout)
    if only_run:
        layout = setup.hide_unused_gpus(config, layout)
        threads.set_default(config, layout)
        setup.pool_host_memory(config, layout)
    return setup.configure(config, layout)


@contextlib.contextmanager
def _without_notices() -> Iterator[None]:
    """A notebook has imported TensorFlow itself, which then logs each reduction to the cell."""
    import tensorflow as tf

    logger = tf.get_logger()
    level = logger.level
    if level != logging.DEBUG:
        logger.setLevel(max(level, logging.WARNING))
    try:
        yield
    finally:
        logger.setLevel(level)


def _run(invocation: Invocation) -> int:
    config = Config(**invocation.flags)
    if config.local_workers and discovery.LAUNCHED not in os.environ:
        return local.run_workers(config.local_workers, invocation.argv)
    if config.local_workers:
        local.exit_with_launcher()
    summary, signal = _train(config, only_run=True)
    if summary["status"] in ("stopped", "interrupted"):
        kept = {name: value for name, value in invocation.flags.items() if name != "stop_after"}
        flags = [
            f"--{name}={values.spell(value)}"
            for name, value in flagfile.all_shown(kept | {"run_dir": summary["run_dir"]}).items()
        ]
        console.say(
            f"Saved step {summary['step']:,}. To resume: python -m trainer {shlex.join(flags)}"
        )
    if signal:
        raise Interrupted(signal)
    return 0


COMMAND = Command(
    summary="Train a model, or resume its run.",
    example="python -m trainer --model=cifar_cnn --towers=2",
    run=_run,
    flags=tuple(FLAGS),
)
