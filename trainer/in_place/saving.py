"""The run folder of a model that is trained in place."""

import contextlib
from collections.abc import Mapping
from typing import Any

from trainer.assembly import description
from trainer.base import stores
from trainer.base.errors import UsageError
from trainer.config import flagfile, rules
from trainer.data import Dataset, Generated
from trainer.in_place.batches import Batch
from trainer.in_place.stepper import Stepper
from trainer.input.loading import Data
from trainer.run_folder import checkpoint_keys, folder
from trainer.run_folder.checkpoints import Checkpoints
from trainer.run_folder.progress import Progress
from trainer.training import agreement, resume
from trainer.training.agreement import Opened
from trainer.training.callbacks import encoding
from trainer.training.observers.tracing import Tracer
from trainer.training.summary import Summarizer, numbers_in
from trainer.training.writer import RunWriter

_CALLERS = "<from Python>"  # as the flags of a run name an object that was passed


class RunFolder:
    """Opening it resumes the stepper, unless that has taken the saved steps itself.

    The weights are loaded at once if the model has them all, and the rest at the first batch.
    """

    def __init__(self, stepper: Stepper) -> None:
        self._stepper, self._stack = stepper, contextlib.ExitStack()
        self._path = stores.local(stepper.runtime.config.run_dir or "")
        self._writer: RunWriter | None = None
        self._tracer: Tracer | None = None
        self._progress, self._is_begun = Progress(), False
        self.resumed: Mapping[str, Any] = {}  # what `save` was given, if the run resumes
        with contextlib.ExitStack() as unless_opened:
            unless_opened.callback(self.close)
            opened = agreement.from_chief(stepper.runtime.strategy, self._open)
            self._before, self._pending = opened.description, opened.checkpoint
            if self._pending and stepper.step:
                self._check_is_own(self._pending.step)
                self._pending = None
            if self._pending:
                self._resume()
            unless_opened.pop_all()
        stepper.on_built, stepper.around_call = self._begin, self._around_call

    def close(self) -> None:
        self._stepper.on_built = lambda batch: None
        self._stepper.around_call = lambda done: contextlib.nullcontext()
        self._stack.close()

    def begin_with(self, batch: Batch) -> None:
        """For a stepper that was built before the folder was opened."""
        if self._stepper.is_built:
            self._begin(batch)

    def most_steps(self, wanted: int) -> int:
        """A step that is traced has a call to itself."""
        return min(wanted, (self._tracer and self._tracer.limit(self._stepper.step)) or wanted)

    def record(self, metrics: Mapping[str, Any], validation: Mapping[str, Any]) -> None:
        if self._writer:
            figures = {"validation": numbers_in(validation)} if validation else {}
            step = self._stepper.step
            record = self._summarizer().record(step, numbers_in(metrics), None, figures)
            self._writer.records.append(record)
            self._progress.recorded_step = step

    def save(self, extra: Mapping[str, Any], status: str = "stopped") -> None:
        """A checkpoint with these plain values, and the weights and the summary."""
        if not self._writer:
            return
        stepper = self._stepper
        own = {"paths": list(stepper.network.weights), "seed": stepper.runtime.config.seed}
        arrays = checkpoint_keys.of_task(encoding.to_arrays(own | {"extra": dict(extra)}))
        self._writer.checkpoint(stepper.state.values(in_pieces=True), self._progress, arrays)
        self._writer.results(self._summarizer().summary(stepper.step, {}, status))

    def _open(self) -> Opened:
        before = self._stack.enter_context(folder.claimed(self._path))
        return Opened(self._path, before, Checkpoints(self._path).newest() if before else None)

    def _check_is_own(self, saved_step: int) -> None:
        if saved_step > self._stepper.step:
            raise UsageError(
                f"{self._path} holds a run at step {saved_step}, and this model has taken "
                f"{self._stepper.step} steps of its own. Use another `run_dir`, or a new model."
            )

    def _resume(self) -> None:
        stepper, checkpoint = self._stepper, self._pending
        assert checkpoint
        arrays = checkpoint_keys.task_in(checkpoint.values)
        self._saved = encoding.from_arrays(arrays) if arrays else {}
        if "paths" not in self._saved:
            raise UsageError(
                f"{self._path} was not written by trainer.fit or trainer.distribute. Use another "
                "`run_dir`, and trainer.load for its weights."
            )
        stepper.reseed(self._saved["seed"])
        stepper.step, self.resumed = checkpoint.step, self._saved["extra"]
        self._progress = Progress(**checkpoint.progress)
        weights, values = stepper.task.model.weights, checkpoint.weights
        saved = [
            values[path]
            for path in self._saved["paths"]
            if not path.startswith(checkpoint_keys.BESIDE_MODEL)
        ]
        self._has_weights = [w.shape for w in weights] == [value.shape for value in saved]
        for weight, value in zip(weights, saved, strict=True) if self._has_weights else ():
            weight.assign(value)

    def _load_state(self) -> None:
        """Weights go by their order, as Keras numbers its layers anew for each model."""
        stepper, checkpoint = self._stepper, self._pending
        assert checkpoint
        paths = dict(zip(self._saved["paths"], stepper.network.weights, strict=False))
        renamed = checkpoint._replace(values=checkpoint_keys.renamed(checkpoint.values, paths))
        values = resume.fitted(renamed, stepper.state.shapes())
        if self._has_weights:  # which the caller may have changed since
            current = stepper.network.values()
            own = {
                p: v for p, v in current.items() if not p.startswith(checkpoint_keys.BESIDE_MODEL)
            }
            values |= checkpoint_keys.flatten(own, {}, {}, {}, {})
        stepper.state.load(checkpoint_keys.variables_in(values))
        self._pending = None

    def _begin(self, batch: Batch) -> None:
        stepper, runtime = self._stepper, self._stepper.runtime
        if self._pending:
            self._load_state()
        if self._is_begun:
            return
        self._is_begun, self._rows = True, batch.rows
        config = rules.with_values(runtime.config, model=_CALLERS, dataset=_CALLERS)
        self._progress.replicas = runtime.strategy.replicas
        self._progress.micro_batches = runtime.strategy.replicas * config.grad_accum
        if config.trace_steps:
            parts = stepper, stepper.latest.inputs, runtime.strategy, ()
            self._tracer = Tracer(
                self._path, config.trace_steps, stepper.step, config.steps or 0, *parts
            )
        if runtime.strategy.worker:
            return
        data = Data(
            Dataset(Generated(iter), name=folder.OF_CALLER),
            stepper.spec,
            batch.examples,
            0,
            {},
            None,
        )
        optimization = stepper.latest.built.updates[0].optimization
        now = description.describe(config, data, runtime.all_devices)
        now |= {
            "pixels": {},
            "optimizer": optimization.words,
            "follows_compile": True,
            "lora_scales": {},
        }
        self._writer = RunWriter(
            self._path,
            description.with_start(self._before, now, stepper.step),
            flagfile.text(config, {**optimization.flags, "batch_size": batch.rows, "steps": None}),
            stepper.network,
            stepper.step,
            Progress(recorded_step=stepper.step),
            config.keep_checkpoints,
            {},
        )
        self._stack.callback(self._writer.close)

    def _around_call(self, done: int) -> contextlib.AbstractContextManager[Any]:
        return self._tracer.around_call(done) if self._tracer else contextlib.nullcontext()

    def _summarizer(self) -> Summarizer:
        stepper, runtime = self._stepper, self._stepper.runtime
        choices = {"steps": stepper.step, "model": stepper.task.model.name, "dataset": "batches"}
        choices |= {"strategy": runtime.config.strategy, "devices": runtime.all_devices}
        choices |= {
            "micro_batches": self._progress.micro_batches,
            "xla": stepper.usual.built.xla.level,
        }
        choices |= {"input": stepper.usual.inputs.name}
        counters = [update.counters for update in stepper.state.updates]
        return Summarizer(
            choices, self._rows, None, runtime.layout.devices, counters, self._progress, False
        )
