"""Workers are separate processes, and start together on one data set."""

import http.server
import os
import socket
import subprocess
import sys
import threading
import zipfile

import pytest
from trainer.input.sources import Unavailable, cache, tfds_download

from tests.support import ROOT
from trainer.base.files import cache_root

WORKERS = 3


@pytest.fixture
def race(tmp_path):
    """Runs a job of racer.py in every worker at once, and gives what each printed."""
    with zipfile.ZipFile(tmp_path / "data.zip", "w") as archive:
        rows = "".join(f"some words {row},{row % 2}\n" for row in range(2000))
        archive.writestr("train.csv", "text,label\n" + rows)
    own = {"TRAINER_OFFLINE": "0", "no_proxy": "127.0.0.1", "KAGGLEHUB_CACHE": str(tmp_path)}

    def run(job, port=0):
        arguments = map(str, (job, tmp_path, WORKERS, port))
        command = [sys.executable, "-m", "tests.input.sources.racer", *arguments]
        workers = [
            subprocess.Popen(command, cwd=ROOT, env=os.environ | own, stdout=subprocess.PIPE)
            for _ in range(WORKERS)
        ]
        try:
            return [worker.communicate(timeout=120)[0].decode().strip() for worker in workers]
        finally:
            for worker in workers:
                worker.kill()

    return run


@pytest.fixture
def server():
    class Answer(http.server.BaseHTTPRequestHandler):
        def do_HEAD(self):
            self.send_response(200)
            self.end_headers()

        def do_GET(self):
            self.server.downloads.append(self.path)
            self.do_HEAD()
            self.wfile.write(b"whole")

    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), Answer) as made:
        made.downloads = []
        threading.Thread(target=made.serve_forever, args=[0.01], daemon=True).start()
        yield made
        made.shutdown()


@pytest.mark.parametrize("job", ["named_set", "kaggle_model"])
def test_one_worker_downloads_and_all_get_the_whole(race, server, job):
    assert race(job, server.server_port) == ["whole"] * WORKERS
    assert len(server.downloads) == 1


def test_workers_unpack_one_archive(race):
    assert race("archive") == ["1000"] * WORKERS
    entries = [path.name for path in (cache_root() / "data").iterdir() if path.is_dir()]
    assert len(entries) == len({name.partition("-")[0] for name in entries}) == 2


def test_workers_fill_one_cache_of_encodings(race):
    assert race("encodings") == [str(sum(range(3000)))] * WORKERS


def test_machines_that_cannot_lock_each_other_out_still_get_a_whole_entry(race):
    assert race("unlocked_machines") == ["whole"] * WORKERS
    assert len([path for path in (cache_root() / "data").iterdir() if path.is_dir()]) == 1


def test_a_machine_with_its_own_copy_leaves_the_entry_of_another(tmp_path, monkeypatch):
    def entry_on(machine, content):
        monkeypatch.setattr(socket, "gethostname", lambda: machine)
        (tmp_path / "copy").write_text(content)
        return cache.cached("kind", [tmp_path / "copy"], None, lambda folder: {})[0]

    entries = [entry_on("one", "a"), entry_on("two", "b"), entry_on("two", "c")]
    assert [entry.exists() for entry in entries] == [True, False, True]


def test_a_folder_that_cannot_take_a_download_is_named(tmp_path, server, monkeypatch):
    monkeypatch.delenv("TRAINER_OFFLINE")
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    monkeypatch.setattr(tfds_download, "HOMES", {"pets": f"http://127.0.0.1:{server.server_port}"})
    (tmp_path / "file").touch()
    with pytest.raises(Unavailable, match="cannot be written.*--data_dir"):
        tfds_download.download("pets", tmp_path / "file" / "under", "", lambda: False)
