"""Downloads a data set through tensorflow-datasets, or says quickly why it cannot.

One process downloads while the others wait. Between machines, that needs a shared file system with
working `flock` locks.
"""

import http.client
import os
import subprocess
import sys
import threading
import urllib.request
from collections.abc import Callable
from pathlib import Path
from typing import Any
from urllib.parse import urlsplit

from trainer.base.errors import UsageError, suggest

from . import locks
from .request import Unavailable, notify

PATIENCE_SECONDS = 2.5
# Where tensorflow-datasets gets these. Knowing it saves importing the library only to give up.
HOMES = {
    "cifar10": "https://www.cs.toronto.edu/~kriz/cifar-10-binary.tar.gz",
    "mnist": "https://storage.googleapis.com/cvdf-datasets/mnist/t10k-labels-idx1-ubyte.gz",
    "fashion_mnist": (
        "http://fashion-mnist.s3-website.eu-central-1.amazonaws.com/t10k-labels-idx1-ubyte.gz"
    ),
}


def library() -> Any:
    """tensorflow-datasets, kept from asking Google's bucket or a cloud's metadata server."""
    os.environ.setdefault("NO_GCE_CHECK", "true")
    import tensorflow_datasets as tfds

    # It has no public switch for the look-up that each new builder makes.
    tfds.core.utils.gcs_utils._is_gcs_disabled = True
    return tfds


def download(dataset: str, top: Path, otherwise: str, is_there: Callable[[], object]) -> None:
    """Prepares `dataset` under `top`, unless `is_there` says that another process just has."""
    url = HOMES.get(dataset) or _first_url(dataset)
    remedy = otherwise or "Pass --data_dir with a folder where tensorflow-datasets has prepared it."
    if os.environ.get("TRAINER_OFFLINE", "") not in ("", "0"):
        raise Unavailable(f"{dataset} is not in {top}, and TRAINER_OFFLINE is set. {remedy}")
    if url and (problem := _unreachable(url)):
        raise Unavailable(
            f"{dataset} is not in {top}, and {urlsplit(url).hostname} cannot be reached "
            f"({problem}). {remedy}"
        )

    def unwritable(error: OSError) -> Unavailable:
        return Unavailable(
            f"{dataset} is not in {top}, which cannot be written ({error.strerror}). {remedy}"
        )

    # One lock for all of a set's configs and versions, which share their downloaded files.
    with locks.exclusive(top / f".{_name(dataset)}.lock", f"downloading {dataset}", unwritable):
        if is_there():
            return
        notify(f"downloading {dataset} into {top}.")
        if status := _prepare_apart(dataset, top):
            raise Unavailable(f"The download of {dataset} failed (exit code {status}). {remedy}")


def prepare(dataset: str, top: str) -> None:
    tfds = library()
    if not sys.stderr.isatty():
        tfds.disable_progress_bar()
    config = tfds.download.DownloadConfig(try_download_gcs=False)
    try:
        builder = tfds.builder(dataset, data_dir=top, try_gcs=False)
        builder.download_and_prepare(download_config=config)
    except Exception as error:  # Each data set has its own code, which can raise anything.
        sys.exit(f"{type(error).__name__}: {error}")


def _prepare_apart(dataset: str, top: Path) -> int:
    """Runs `prepare` in a process of its own, since builders start TensorFlow's runtime."""
    package = Path(str(sys.modules["trainer"].__file__)).parent
    code = (
        "import sys; sys.path.append(sys.argv[1]); "
        f"from {__name__} import prepare; prepare(*sys.argv[2:])"
    )
    command = [sys.executable, "-P", "-c", code, str(package.parent), dataset, str(top)]
    return subprocess.run(command, stdout=2, check=False).returncode


def _name(dataset: str) -> str:
    return dataset.partition(":")[0].partition("/")[0]


def _first_url(dataset: str) -> str | None:
    tfds, name = library(), _name(dataset)
    known = tfds.list_builders(with_community_datasets=False)
    if name not in known:
        near = suggest(name, [*HOMES, "fashion_sample", *sorted(set(known) - set(HOMES))], most=4)
        raise UsageError(f"There is no file, folder or data set called {dataset}. {near}")
    urls = tfds.builder_cls(name).url_infos or ()
    return next((url for url in urls if url.startswith("http")), None)


def _unreachable(url: str) -> str | None:
    """Why `url` is surely out of reach. A slow or failing server is for the library to try again.

    It waits in a thread, as a name look-up has no time limit.
    """
    problems: list[str] = []

    def ask() -> None:
        try:
            urllib.request.urlopen(urllib.request.Request(url, method="HEAD"), timeout=60).close()
        except (OSError, http.client.HTTPException) as error:
            if isinstance(reason := getattr(error, "reason", None), OSError):
                problems.append(str(reason))

    thread = threading.Thread(target=ask, daemon=True)
    thread.start()
    thread.join(PATIENCE_SECONDS)
    return problems[0] if problems else None
