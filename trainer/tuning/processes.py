"""Times settings in other processes, so that one which hangs or dies takes only itself along.

TensorFlow fixes its threads at the first op, so each pair of thread counts has a process, which
serves all settings with that pair. This process never loads TensorFlow.
"""

import contextlib
import multiprocessing
import os
import signal
import tempfile
import threading
import time
import traceback
from collections.abc import Mapping
from multiprocessing.connection import Connection
from typing import Any, NamedTuple

from tqdm import tqdm

from trainer.base import errors
from trainer.base.errors import RunError, UsageError
from trainer.cluster import local
from trainer.config.schema import Config
from trainer.devices import driver, threads
from trainer.devices.startup import load_tensorflow
from trainer.tuning.search import Failed
from trainer.tuning.space import RunFacts, Setting

_MOST_BUILT = 4  # the original and the finalists
_SHARE_FOR_BUILT = 0.3  # of the memory, so that --input=auto still chooses as in a run


class Opened(NamedTuple):
    """What the first process says of the run as it was given."""

    facts: RunFacts
    build_seconds: float
    warnings: str
    fixed: dict[str, Any]  # the flags that name the data, if it stands in for the model's own


class Comparison(NamedTuple):
    """What a setting's first steps show beside the original's."""

    at_first_step: str  # the weight that differs by more than rounding; empty if there is none
    at_any_step: str
    is_in_doubt: bool  # training amplifies rounding, and half precision hides faults in it


class Raised(Failed):
    """With the error as the command line would tell it, for when the original is what failed."""

    def __init__(self, setting: Setting, reason: str, error: UsageError | RunError) -> None:
        super().__init__(setting, reason)
        self.error = error


class Processes:
    """The `Timer` of a search. `flags` are the run's, as text."""

    def __init__(self, flags: Mapping[str, str], turn_seconds: float) -> None:
        self._flags, self._turn_seconds = dict(flags), turn_seconds
        self.original = Setting.of(Config(**flags))
        self._processes: dict[object, tuple[Any, Connection]] = {}
        self._built: list[Setting] = []  # the least recently used first
        self._most_built = _MOST_BUILT
        self._scratch = tempfile.TemporaryDirectory(prefix="tune-")
        self._references: dict[str | None, Any] = {}
        # A fork of a server that has done the imports saves their seconds, but CUDA forbids one.
        has_cards = bool((found := driver.driver()) and found.cards)
        self._context: Any = multiprocessing.get_context("spawn" if has_cards else "forkserver")
        multiprocessing.set_forkserver_preload(["trainer.tuning.preloaded"])
        os.environ.update(local.path_to_checkout())  # the server starts with no sys.path of ours

    def now(self) -> float:
        return time.monotonic()

    def open(self, until: float) -> Opened:
        opened: Opened = self._ask(self.original, until, "open")
        self._built = [self.original]
        fit = int(_SHARE_FOR_BUILT / max(opened.facts.memory_share, 1e-9))
        self._most_built = min(max(fit, 1), _MOST_BUILT)
        return opened

    def step_seconds(self, setting: Setting, until: float) -> float:
        if setting not in self._built:
            self._keep(self._most_built - 1, setting, until)
        seconds = self._ask(setting, until, "step_seconds", setting, self._turn_seconds)
        self._built = [*(each for each in self._built if each != setting), setting]
        return seconds

    def difference(self, setting: Setting, until: float) -> str:
        """As `verify` judges: float64 decides, unless the run's own precision leaves no doubt."""
        own = self._compared(setting, None, until)
        if not own.is_in_doubt:
            return own.at_any_step
        try:
            return self._compared(setting, "float64", until).at_any_step
        except Raised:  # a model may fail in any way in a type it never met
            return own.at_first_step

    def close(self) -> None:
        for key in list(self._processes):
            self._end(key)
        self._scratch.cleanup()

    def _compared(self, setting: Setting, precision: str | None, until: float) -> Comparison:
        if precision not in self._references:
            self._keep(self._most_built - 1, self.original, until, spared=setting)
            self._references[precision] = self._ask(self.original, until, "weights", precision)
        self._keep(self._most_built - 1, setting, until, spared=setting)
        reference = self._references[precision]
        return self._ask(setting, until, "compare", setting, precision, reference)

    def _keep(
        self, count: int, asked: Setting, until: float, spared: Setting | None = None
    ) -> None:
        """Lets go of built steps until `count` are left, and of processes that then have none."""
        self._built.sort(
            key=lambda each: each == spared or (bool(spared) and each == self.original)
        )
        while len(self._built) > count:
            oldest = self._built.pop(0)
            if self._key(oldest) in map(self._key, [*self._built, asked]):
                with contextlib.suppress(Failed):
                    self._ask(oldest, until, "release", oldest)
            else:
                self._end(self._key(oldest))

    def _ask(self, setting: Setting, until: float, method: str, *arguments: Any) -> Any:
        started = self.now()
        if started >= until:
            raise Failed(setting, "the time was up")
        if self._key(setting) not in self._processes:
            self._start(setting)
        process, connection = self._processes[self._key(setting)]
        try:
            connection.send((method, arguments))
            if not connection.poll(max(until - self.now(), 0)):
                self._end(self._key(setting))
                raise Failed(setting, f"given up after {self.now() - started:.0f} s")
            answer, failure = connection.recv()
        except (EOFError, OSError):
            self._end(self._key(setting))
            raise Failed(setting, f"its process died with exit code {process.exitcode}") from None
        if failure:
            raise Raised(setting, *failure)
        return answer

    def _key(self, setting: Setting) -> object:
        """Of its process. A mirrored original may split the cards, which is for good too."""
        may_split = setting.strategy == "mirrored" and setting.layout == self.original.layout
        by_default = threads.by_default(setting.towers, threads.cores())
        return setting.threads, setting.threads == (None, None) and by_default, may_split

    def _start(self, setting: Setting) -> None:
        ours, theirs = self._context.Pipe()
        arguments = theirs, self._flags, setting, self._scratch.name
        process = self._context.Process(target=_serve, args=arguments)
        process.start()
        theirs.close()
        self._processes[self._key(setting)] = process, ours

    def _end(self, key: object) -> None:
        self._built = [each for each in self._built if self._key(each) != key]
        if key in self._processes:
            process, connection = self._processes.pop(key)
            with contextlib.suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)  # with its feed workers
            process.kill()
            process.join()
            connection.close()


def _serve(connection: Connection, flags: Mapping[str, str], first: Setting, scratch: str) -> None:
    os.setsid()
    threading.Thread(target=_end_with_parent, daemon=True).start()
    with open(os.devnull, "wb") as nowhere:
        for descriptor in (1, 2):
            os.dup2(nowhere.fileno(), descriptor)
    os.environ.setdefault("TF_FORCE_GPU_ALLOW_GROWTH", "true")  # the processes share the cards
    tqdm.set_lock(threading.RLock())  # its default is a semaphore, which a kill would leak
    load_tensorflow()
    from trainer.tuning.steps import Steps

    steps = Steps(flags, first, scratch)
    while True:
        method, arguments = connection.recv()
        try:
            connection.send((getattr(steps, method)(*arguments), None))
        except (UsageError, RunError) as error:
            kind = UsageError if isinstance(error, UsageError) else RunError
            connection.send((None, (str(error).split(". ")[0], kind(str(error)))))
        except Exception as error:
            whole = RunError(f"The run fails as it was given.\n{traceback.format_exc().rstrip()}")
            connection.send((None, (errors.cause(error), whole)))


def _end_with_parent() -> None:
    parent = multiprocessing.parent_process()
    assert parent
    parent.join()
    os.killpg(os.getpid(), signal.SIGKILL)
