"""Keeps the programs that XLA compiles for a CPU from one command to the next.

TensorFlow finds an entry by the program's own HLO, so a changed model never gets an old one. It
ends the run if an entry is cut short or cannot be written. So it is given a temporary folder, with
links to the entries that are whole, and what it adds there is copied to the cache afterwards.
"""

import contextlib
import hashlib
import importlib.util
import os
import platform
import re
import shutil
import tempfile
from collections.abc import Iterator
from pathlib import Path

from trainer.base.files import cache_root
from trainer.devices import threads

MOST_BYTES = 512 << 20
_VARIABLE, _FLAG = "TF_XLA_FLAGS", "--tf_xla_persistent_cache"
_PROCESSOR = Path("/proc/cpuinfo")


@contextlib.contextmanager
def in_use() -> Iterator[None]:
    """Enter it before TensorFlow is imported. Processes that are started inside share it."""
    given = os.environ.get(_VARIABLE, "")
    has_room = shutil.disk_usage(tempfile.gettempdir()).free > 2 * MOST_BYTES
    if _FLAG in given or not (has_room and _PROCESSOR.exists()):
        yield
        return
    kept = cache_root() / "programs" / _machine()
    with tempfile.TemporaryDirectory(
        prefix="trainer-programs-", ignore_cleanup_errors=True
    ) as name:
        with contextlib.suppress(OSError):
            for entry in kept.iterdir():
                if entry.suffix == f".{entry.stat().st_size}":
                    Path(name, entry.stem).symlink_to(entry)
        os.environ[_VARIABLE] = f'{given} {_FLAG}_directory="{name}" {_FLAG}_device_types=CPU'
        try:
            yield
        finally:
            with contextlib.suppress(OSError):
                _keep(Path(name), kept)


def _machine() -> str:
    """A hash of all else that the machine code depends on."""
    features = re.findall(r"(?m)^(?:flags|Features)\s*:.*", _PROCESSOR.read_text())[:1]
    installed = importlib.util.find_spec("tensorflow")
    version = (
        installed and installed.origin and (installed.origin, os.stat(installed.origin).st_mtime)
    )
    facts = platform.machine(), features, threads.cores(), version, os.environ.get("XLA_FLAGS")
    return hashlib.sha256(repr(facts).encode()).hexdigest()[:16]


def _keep(made: Path, kept: Path) -> None:
    """An entry's name ends with its size. The oldest go once there are `MOST_BYTES`."""
    if not (new := [path for path in made.glob("*.pb") if not path.is_symlink()]):
        return
    kept.mkdir(parents=True, exist_ok=True)
    for path in new:
        partial = shutil.copyfile(path, kept / f"{path.name}.partial-{os.getpid()}")
        partial.replace(kept / f"{path.name}.{path.stat().st_size}")
    total = 0
    for entry in sorted(kept.parent.glob("*/*"), key=lambda path: -path.stat().st_mtime):
        if (total := total + entry.stat().st_size) > MOST_BYTES:
            entry.unlink()
