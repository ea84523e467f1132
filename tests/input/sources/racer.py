"""A worker that wants what its peers want. Usage: python -m ...racer JOB FOLDER WORKERS [PORT]

A job's slow part goes on only when every worker has begun the job, so the workers always overlap.
"""

import os
import socket
import sys
import time
import types
import urllib.request
from pathlib import Path

import numpy as np
from trainer.input.sources import Request, cache, open_dataset, tfds, tfds_download

job, top, workers = sys.argv[1], Path(sys.argv[2]), int(sys.argv[3])
url = f"http://127.0.0.1:{sys.argv[-1]}/"


def meet(place):
    (top / f"{place}-{os.getpid()}").touch()
    while len(list(top.glob(f"{place}-*"))) < workers:
        time.sleep(0.005)


def fetch(folder):
    """As the libraries do: no lock, and the result is whole only at the end."""
    folder.mkdir(parents=True)
    (folder / "dataset_info.json").write_bytes(urllib.request.urlopen(url).read())


def named_set():
    reachable = tfds_download._unreachable
    tfds_download.HOMES = {"pets": url}
    tfds_download._unreachable = lambda url: reachable(url) or meet("missed")
    tfds_download._prepare_apart = lambda name, into: fetch(into / name / "1.0.0")
    tfds.read = lambda folder, request, like: (folder / tfds.INFO).read_text()
    return tfds.read_named(Request("pets", data_dir=str(top)), None)


def kaggle_model():
    from trainer.models.text import sources

    def model_download(handle):
        if not (top / "model" / "dataset_info.json").exists():
            fetch(top / "model")
        return top / "model"

    sys.modules["kagglehub"] = types.SimpleNamespace(model_download=model_download)
    meet("start")
    return (sources.find("kaggle:a/b/c/d/1")[1] / "dataset_info.json").read_text()


def archive():
    meet("start")
    return int(open_dataset(Request(str(top / "data.zip"))).train.all_labels().sum())


def encodings():
    from trainer.models.text import encodings

    meet("start")
    texts = [b"x" * length for length in range(3000)]
    return int(encodings.cached("sum", texts, 1, lambda part: np.c_[[*map(len, part)]]).sum())


def unlocked_machines():
    """Each worker stands for a machine whose locks the others do not see."""
    import filelock

    def build(folder):
        (folder / "first").write_text("who")
        meet("building")
        (folder / "second").write_text("le")
        return {}

    filelock.FileLock.acquire = filelock.FileLock.release = lambda *args, **options: None
    socket.gethostname = lambda: str(os.getpid())
    folder, _ = cache.cached("kind", [top / "data.zip"], None, build)
    return (folder / "first").read_text() + (folder / "second").read_text()


print(globals()[job]())
