"""Run folders on object stores. A process works in a local copy, and `send`s what has changed.

A store writes one object whole or not at all, and cannot rename a folder. So a checkpoint counts
only if it has its index, which is sent last and deleted first. One that is to be replaced is first
sent under a spare name. Checkpoints and weights are empty in the copy until they are `fetch`ed.

Every function here leaves a path that is not in such a copy as it is.
"""

import atexit
import contextlib
import os
import re
import shutil
import tempfile
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

from trainer.base import files
from trainer.base.errors import RunError, UsageError, cause
from trainer.base.store_lease import Held, Lease

_PACKAGES = {"s3": "s3fs", "gs": "gcsfs", "az": "adlfs"}
_FIRST, _LAST, _LOCK = "run.json", "summary.json", ".lock"
_INDEX, _SPARE = "ckpt.index", ".spare"
_CHECKPOINT = re.compile(r"(checkpoints/[^/]+)/[^/]+")
_copies: dict[str, "_Copy"] = {}  # by URL


def is_url(name: object) -> bool:
    """Of a store that is known here, and with no password or signature in it."""
    return isinstance(name, str) and bool(re.fullmatch(rf"({'|'.join(_PACKAGES)})://[^:?]+", name))


def local(name: str | os.PathLike[str]) -> Path:
    """The folder itself, or an up-to-date copy of the one at a URL."""
    if not is_url(name):
        return Path(name).expanduser()
    if (url := str(name).rstrip("/")) not in _copies:
        _copies[url] = _Copy(url)
    if not _copies[url].lease:
        _copies[url].refresh()
    return _copies[url].path


def with_urls(text: str) -> str:
    """With each copy's path replaced by its URL."""
    for url, copy in _copies.items():
        text = text.replace(str(copy.path), url)
    return text


def is_copy(path: Path) -> bool:
    return _copy_with(path) is not None


def fetch(path: Path) -> None:
    """Downloads a large file, or those of a folder."""
    if copy := _copy_with(path):
        copy.fetch(path.relative_to(copy.path).as_posix())


def send(path: Path) -> None:
    """Uploads one file, or all that has changed in a `leased` run folder."""
    if copy := _copy_with(path):
        copy.send(None if path == copy.path else path.relative_to(copy.path).as_posix())


def leased(path: Path) -> contextlib.AbstractContextManager[None]:
    """Inside, no other process writes to the store's folder. The rest is sent at the end."""
    return copy.leased() if (copy := _copy_with(path)) else contextlib.nullcontext()


def _copy_with(path: Path) -> "_Copy | None":
    return next((copy for copy in _copies.values() if path.is_relative_to(copy.path)), None)


class _Copy:
    def __init__(self, url: str) -> None:
        scheme, _, self._root = url.partition("://")
        try:
            import fsspec

            self._store = fsspec.filesystem(scheme, use_listings_cache=False)
        except ImportError:
            raise UsageError(f"{url} needs a package: `pip install {_PACKAGES[scheme]}`.") from None
        self._url = url
        self.lease: Lease | None = None
        self.path = Path(tempfile.mkdtemp(prefix="trainer-"), self._root.rpartition("/")[2])
        self._is_unsent = False
        self._listed: dict[str, Any] = {}  # each object's entry, or None if this process sent it
        self._stamps: dict[str, tuple[int, ...]] = {}  # of each file, when it equalled its object
        self._absent: dict[str, str] = {}  # the object of each file that is yet to be fetched
        atexit.register(self._remove)

    def refresh(self) -> None:
        if self._is_unsent:  # that copy stays for its user
            self.path = Path(tempfile.mkdtemp(prefix="trainer-"), self.path.name)
            self._is_unsent, self._listed = False, {}
        with self._errors():
            listed = self._listing()
            if listed == self._listed:
                return
            shutil.rmtree(self.path, ignore_errors=True)
            self._listed, self._stamps, self._absent = {}, {}, _sources(listed)
            for name in list(self._absent):
                (self.path / name).parent.mkdir(parents=True, exist_ok=True)
                (self.path / name).touch()
                self._stamps[name] = self._stamp(name)
                if _FIRST in listed and not _is_large(name):
                    self._download(name)
            self._listed = listed

    def fetch(self, wanted: str) -> None:
        with self._errors():
            for name in [name for name in self._absent if Path(name).is_relative_to(wanted)]:
                if self._stamp(name) == self._stamps[name]:  # or it has been written since
                    self._download(name)

    @contextlib.contextmanager
    def leased(self) -> Iterator[None]:
        with self._errors():
            lease = Lease(self._store, f"{self._root}/{_LOCK}")
        try:
            self.refresh()
            self.lease = lease
            yield
        finally:
            try:
                if self.lease and (self.path / _FIRST).exists():
                    self.send(None)
            finally:
                self.lease = None
                lease.release()

    def send(self, only: str | None) -> None:
        self._is_unsent = True
        try:
            if only:
                self._upload(only, only)
            elif self.lease and self.lease.is_held():
                self._send_changes()
            else:
                raise PermissionError("another run has taken it over")
        except Exception as error:  # each store's client has errors of its own
            raise RunError(
                f"Cannot write to {self._url} ({cause(error)}). What it had is intact, so the same "
                f"command resumes from there. The newer files are in {self.path.parent}."
            ) from None
        self._is_unsent = False

    def _send_changes(self) -> None:
        names = (p.relative_to(self.path).as_posix() for p in self.path.rglob("*") if p.is_file())
        stamps = {n: self._stamp(n) for n in names if files.PARTIAL not in n and _LOCK not in n}
        changed = [name for name, stamp in stamps.items() if stamp != self._stamps.get(name)]
        for name in sorted(changed, key=lambda name: name != _FIRST):
            if name != _LAST and not name.startswith("checkpoints/"):
                self._upload(name, name)
        for folder in sorted(set(map(_folder_of, changed)) - {""}):  # `base` comes before a step
            own = [name for name in stamps if _folder_of(name) == folder]
            if f"{folder}/{_INDEX}" in self._listed:
                self._upload_checkpoint(own, folder + _SPARE)
            self._upload_checkpoint(own, folder)
        for name in (n for n in ("checkpoints/checkpoint", _LAST) if n in changed):
            self._upload(name, name)
        self._absent = {n: key for n, key in self._absent.items() if n in stamps.keys() - changed}
        sources = _sources(self._listed)
        self._delete(self._listed.keys() - {sources.get(name) for name in stamps})
        self._stamps = stamps

    def _upload_checkpoint(self, names: list[str], folder: str) -> None:
        self._delete([name for name in self._listed if _folder_of(name) == folder])
        for name in sorted(names, key=lambda name: name.endswith(_INDEX)):
            self._upload(name, f"{folder}/{Path(name).name}")

    def _upload(self, name: str, key: str) -> None:
        if _is_large(name):
            self._store.put_file(str(self.path / name), f"{self._root}/{key}")
        else:  # which may grow meanwhile
            self._store.pipe_file(f"{self._root}/{key}", (self.path / name).read_bytes())
        self._listed[key] = None

    def _delete(self, keys: Iterable[str]) -> None:
        for key in sorted(keys, key=lambda key: not key.endswith(_INDEX)):
            self._store.rm_file(f"{self._root}/{key}")
            del self._listed[key]

    def _download(self, name: str) -> None:
        partial = self.path / (name + files.PARTIAL)
        self._store.get_file(f"{self._root}/{self._absent[name]}", str(partial))
        partial.replace(self.path / name)
        self._stamps[name] = self._stamp(name)
        del self._absent[name]

    def _listing(self) -> dict[str, Any]:
        """A folder that is no run's may be huge, and its first level is enough to refuse it."""
        depth = None if self._store.exists(f"{self._root}/{_FIRST}") else 1
        found = self._store.find(self._root, depth, withdirs=bool(depth), detail=True)
        named = {key.removeprefix(self._root)[1:]: entry for key, entry in found.items()}
        return {n: e for n, e in named.items() if {"", ".", "..", _LOCK}.isdisjoint(n.split("/"))}

    def _stamp(self, name: str) -> tuple[int, ...]:
        with contextlib.suppress(FileNotFoundError):
            status = (self.path / name).stat()
            return status.st_ino, status.st_size, status.st_mtime_ns
        return ()

    @contextlib.contextmanager
    def _errors(self) -> Iterator[None]:
        try:
            yield
        except Held:
            raise UsageError(
                f"Another run is using {self._url}. Wait for it, stop it, or use another --run_dir."
            ) from None
        except Exception as error:
            raise UsageError(
                f"Cannot open {self._url} ({cause(error)}). Check the bucket's name, your "
                "credentials and the network, and try again."
            ) from None

    def _remove(self) -> None:
        if not self._is_unsent:
            shutil.rmtree(self.path.parent, ignore_errors=True)


def _folder_of(name: str) -> str:
    """That of a checkpoint, or empty."""
    return match[1] if (match := _CHECKPOINT.fullmatch(name)) else ""


def _is_large(name: str) -> bool:
    return bool(_folder_of(name)) or name == "weights.npz"


def _sources(objects: dict[str, Any]) -> dict[str, str]:
    """The object of each of the folder's files. A checkpoint that is not whole has none."""
    whole = {_folder_of(key) for key in objects if key.endswith(f"/{_INDEX}")}
    used = {"", *whole} - {folder + _SPARE for folder in whole}
    return {
        key.replace(f"{_SPARE}/", "/") if _folder_of(key) else key: key
        for key in objects
        if _folder_of(key) in used
    }
