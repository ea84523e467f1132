"""Keeps a folder on an object store to one writer, by an object that its holder rewrites."""

import contextlib
import itertools
import threading
import time
import uuid
from typing import Any

from trainer.base import locks


class Held(Exception):
    """A live process has the lease."""


class Lease:
    """One that is not renewed for a whole term is taken over, so no two clocks need agree."""

    def __init__(self, store: Any, key: str) -> None:
        """`store` is a file system of fsspec's. Raises `Held` if the holder lives."""
        self._store, self._key, self._token = store, key, uuid.uuid4().bytes
        self._pause, self._released = locks.LEASE_SECONDS / 10, threading.Event()
        try:
            store.pipe_file(key, self._token, mode="create")
        except FileExistsError:
            self._take_over()
        self._renewing = threading.Thread(target=self._renew, name="lease", daemon=True)
        self._renewing.start()

    def is_held(self) -> bool:
        return self._read().startswith(self._token)

    def release(self) -> None:
        self._released.set()
        self._renewing.join()
        with contextlib.suppress(Exception):  # it lapses in any case
            if self.is_held():
                self._store.rm_file(self._key)

    def _take_over(self) -> None:
        first = self._read()
        for _ in range(10 if first else 0):
            time.sleep(self._pause)
            if self._read() not in (first, b""):
                raise Held
        self._store.pipe_file(self._key, self._token)
        time.sleep(self._pause)  # of two that take it at once, the later write stays
        if not self.is_held():
            raise Held

    def _renew(self) -> None:
        for count in itertools.count():
            if self._released.wait(self._pause):
                return
            with contextlib.suppress(Exception):  # the next upload tells of a store that is gone
                if self.is_held():
                    self._store.pipe_file(self._key, self._token + b"%d" % count)

    def _read(self) -> bytes:
        try:
            return self._store.cat_file(self._key)
        except FileNotFoundError:
            return b""
