"""Run folders on an S3 server that the tests start on loopback."""

import json
import logging
import os
import uuid
from pathlib import Path

import fsspec
import numpy as np
import pytest

import trainer
from tests import toys
from tests.support import as_argv, largest_difference, records, saved_weights, start, toy
from trainer import Config, RunError, UsageError
from trainer.base import locks, stores
from trainer.base.store_lease import Lease
from trainer.cli.main import main
from trainer.run_folder import folder
from trainer.run_folder.checkpoints import Checkpoints

pytestmark = pytest.mark.usefixtures("in_tmp")
FLAGS = toy("plain", "plain_data", steps=6, xla="off", log_every=1, checkpoint_every=2)


@pytest.fixture(scope="module")
def store():
    from moto.server import ThreadedMotoServer

    logging.getLogger("werkzeug").setLevel(logging.ERROR)
    server = ThreadedMotoServer("127.0.0.1", 0, verbose=False)
    server.start()
    with pytest.MonkeyPatch.context() as patch:
        for name in [n for n in os.environ if n.startswith("AWS_") or n.lower().endswith("_proxy")]:
            patch.delenv(name)
        patch.setenv("AWS_ENDPOINT_URL", "http://{}:{}".format(*server.get_host_and_port()))
        patch.setenv("AWS_EC2_METADATA_DISABLED", "true")
        for name in ("AWS_ACCESS_KEY_ID", "AWS_SECRET_ACCESS_KEY"):
            patch.setenv(name, "made-up")
        # A worker may come back to this file, and the client that fsspec kept has the old port.
        fsspec.get_filesystem_class("s3").clear_instance_cache()
        yield fsspec.filesystem("s3", use_listings_cache=False)  # the one that the product gets
    server.stop()


@pytest.fixture
def url(store, monkeypatch):
    monkeypatch.setattr(stores, "_copies", {})
    monkeypatch.setattr(locks, "LEASE_SECONDS", 0.5)
    store.mkdir(bucket := uuid.uuid4().hex)
    return f"s3://{bucket}/runs/first"


def train(run_dir, **flags):
    stores._copies.clear()  # as in a new process
    return trainer.train(Config(**FLAGS | flags, run_dir=run_dir))


def downloaded(store, url):
    store.get(f"{url}/", (name := uuid.uuid4().hex) + "/", recursive=True)
    return Path(name)


def names_in(path):
    return {str(each.relative_to(path)) for each in path.rglob("[!.]*") if each.is_file()}


def test_a_run_resumes_from_the_store_and_leaves_an_ordinary_folder_there(store, url, capsys):
    train("local", keep_checkpoints=2)
    assert train(url, stop_after=3, keep_checkpoints=2)["run_dir"] == url
    train(url)
    assert f"run      {url}, resumed at step 3" in capsys.readouterr().out
    copy = downloaded(store, url)
    assert names_in(copy) == names_in(Path("local")) and not (copy / ".lock").exists()
    assert largest_difference(saved_weights(copy), saved_weights("local")) == 0
    assert [r["loss"] for r in records(copy)] == [r["loss"] for r in records("local")]


@pytest.mark.slow
def test_every_command_opens_it_and_fetches_only_what_it_needs(store, url, capsys):
    train(url, validation_split=0.2)
    stores._copies.clear()
    wanted = saved_weights(copy := downloaded(store, url))
    for weight in trainer.load(url).weights:
        np.testing.assert_array_equal(weight, wanted[weight.path])
    fetched = {p.parent.name for p in stores.local(url).rglob("ckpt.*") if p.stat().st_size}
    assert fetched == {"step_000006"}

    store.rm_file(f"{url}/report.html")
    for argv in (["report", url], ["export", url, "--output=m.keras"], ["eval", url, "--json"]):
        assert main(argv) == 0
    found = json.loads(capsys.readouterr().out.splitlines()[-1])
    assert found["validation"] == pytest.approx(records(copy)[-1]["validation"])
    assert store.exists(f"{url}/report.html")
    assert main(["compare", url, "--output=rows.json"]) == 0
    assert url in Path("rows.json").read_text()

    assert main([f"--fork_from={url}@4", "--run_dir=fork"]) == 0
    assert main([f"--config={url}", "--run_dir=again"]) == 0
    train("warm", init_from=url, learning_rate=0, optimizer="sgd")
    for run in ("fork", "again", "warm"):
        assert largest_difference(saved_weights(run), wanted) == 0


def test_fit_resumes_from_the_store(url):
    def fitted(epochs, **flags):
        stores._copies.clear()
        model = toys.plain(trainer.DataSpec((6,), 2))
        model.set_weights([np.full(weight.shape, 0.1) for weight in model.weights])
        model.compile("sgd", "mse")
        x = np.linspace(0, 1, 48).reshape(8, 6)
        history = trainer.fit(model, x, x[:, :2], 4, epochs, 0, shuffle=False, xla="off", **flags)
        return history.epoch, model.get_weights()[0]

    fitted(1, run_dir=url)
    np.testing.assert_array_equal(fitted(2, run_dir=url)[1], fitted(2)[1])
    assert Checkpoints(stores.local(url)).steps() == [2, 4]


@pytest.mark.slow
def test_a_kill_after_any_request_leaves_a_whole_checkpoint(store, url, monkeypatch):
    """One checkpoint is kept, and that of step 2 is replaced, as a callback's last change does."""
    train(url, stop_after=1, keep_checkpoints=1)
    states = []

    def watched(stock):
        def request(*arguments, **options):
            stock(*arguments, **options)
            if ".lock" not in arguments[0]:
                states.append({key: store.cat_file(key) for key in store.find(url)})

        return request

    with monkeypatch.context() as patch, folder.claimed(path := stores.local(url)):
        for name in ("put_file", "pipe_file", "rm_file"):
            patch.setattr(store, name, watched(getattr(store, name)))
        for step, mark in ((2, 20), (2, 21), (3, 30)):
            Checkpoints(path).save(step, {"mark": np.full(mark, mark)}, {"mark": mark})
            Checkpoints(path).prune(1, ())
            stores.send(path)

    marks = []
    for number, objects in enumerate(states):
        kept = {k.replace("first", f"cut{number}"): v for k, v in objects.items()}
        store.pipe({key: value for key, value in kept.items() if "/ckpt" in key or "run.j" in key})
        checkpoints = Checkpoints(stores.local(url.replace("first", f"cut{number}")))
        newest = checkpoints.newest()
        assert newest.step == checkpoints.steps()[-1]  # none was passed over as damaged
        marks.append(mark := newest.progress.get("mark", 0))
        assert newest.values.get("mark", np.empty(0)).tolist() == [mark] * mark
    assert marks == sorted(marks) and set(marks) == {0, 20, 21, 30}
    assert [Path(name).name for name in store.ls(f"{url}/checkpoints")] == [
        "checkpoint",
        "step_000003",
    ]


@pytest.mark.slow
def test_a_killed_run_resumes_to_the_same_weights(store, url):
    flags = FLAGS | {"steps": 60, "keep_checkpoints": 1}
    process = start(*as_argv(flags), f"--run_dir={url}")
    while not store.exists(f"{url}/checkpoints/checkpoint"):
        assert process.poll() is None
    process.kill()
    process.communicate()
    assert store.exists(f"{url}/.lock") and not store.exists(f"{url}/summary.json")
    train(url, **flags | {"checkpoint_every": 60})
    train("local", **flags | {"checkpoint_every": 60})
    assert largest_difference(saved_weights(downloaded(store, url)), saved_weights("local")) == 0


def test_a_second_run_is_refused_and_one_that_lost_its_lease_writes_no_more(store, url):
    train(url, stop_after=2)
    other = Lease(store, f"{url}/.lock")
    with pytest.raises(UsageError, match=f"Another run is using {url}"):
        train(url)
    other.release()

    with (
        pytest.raises(RunError, match="another run has taken it over"),
        folder.claimed(path := stores.local(url)),
    ):
        stores._copies[url].lease.release()
        store.pipe_file(f"{url}/.lock", b"another")
        (path / "notes.txt").write_text("newer")
    assert not store.exists(f"{url}/notes.txt") and store.cat_file(f"{url}/.lock") == b"another"
    assert stores.local(url) != path and (path / "notes.txt").read_text() == "newer"


def test_a_download_that_fails_is_not_taken_for_damage(store, url, monkeypatch):
    train(url, stop_after=4)
    before, stock = store.find(url), store.get_file

    def get_file(key, path):
        return stock(key.replace("step_000004", "gone"), path)

    monkeypatch.setattr(store, "get_file", get_file)
    with pytest.raises(UsageError, match=f"Cannot open {url}"):
        train(url)
    assert store.find(url) == before


def test_other_objects_and_a_missing_bucket_are_refused(store, url, capsys):
    store.pipe_file(f"{url}/photos/cat.png", b"mine")
    assert main([*as_argv(FLAGS), f"--run_dir={url}"]) == 2
    assert f"{url} holds files that are not a run's (photos)" in capsys.readouterr().err
    assert len(store.find(url)) == 1
    assert main([*as_argv(FLAGS), "--run_dir=s3://no-such-bucket/run"]) == 2
    assert "Check the bucket's name" in capsys.readouterr().err
    assert main(["eval", f"{url}2"]) == 2
    assert f"{url}2 is not a run folder" in capsys.readouterr().err
