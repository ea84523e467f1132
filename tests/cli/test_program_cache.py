"""A second command finds the programs that the first compiled, and a bad cache does no harm."""

import os
from pathlib import Path

import pytest

from tests.support import as_argv, largest_difference, saved_weights, start, toy
from trainer.cli import program_cache

pytestmark = pytest.mark.usefixtures("in_tmp")


@pytest.fixture(autouse=True)
def own_cache(in_tmp, monkeypatch):
    monkeypatch.setenv("TRAINER_CACHE", str(in_tmp / "cache"))
    monkeypatch.setenv("TF_XLA_FLAGS", "")


def entries():
    return {path: path.stat().st_mtime_ns for path in Path("cache").glob("programs/*/*")}


@pytest.mark.slow
def test_it_is_used_again_but_not_for_another_step(fresh_processes):
    def weights(folder, **flags):
        flags = toy("plain", "plain_data", steps=3, xla="on", run_dir=folder, **flags)
        with start(*as_argv(flags)) as job:
            output, _ = job.communicate()
        assert job.returncode == 0, output
        return saved_weights(folder)

    first, made = weights("first"), entries()
    assert made and largest_difference(weights("second"), first) == 0 and entries() == made
    assert largest_difference(weights("other", learning_rate=0.5), first) > 0


def add(name, size):
    os.environ["TF_XLA_FLAGS"] = ""
    with program_cache.in_use():
        folder = Path(os.environ["TF_XLA_FLAGS"].split('"')[1])
        offered = sorted(path.name for path in folder.iterdir())
        (folder / f"{name}.pb").write_bytes(bytes(size))
    return offered


def test_an_entry_that_is_cut_short_is_not_offered():
    assert (add("a", 10), add("b", 10)) == ([], ["a.pb"])
    os.truncate(min(entries()), 5)
    assert add("c", 10) == ["b.pb"]


def test_the_oldest_go_and_a_cache_that_cannot_be_written_is_passed_over(monkeypatch):
    monkeypatch.setattr(program_cache, "MOST_BYTES", 25)
    for age, name in enumerate("abc"):
        add(name, 10)
        os.utime(next(path for path in entries() if path.name[0] == name), (age, age))
    assert sorted(path.name for path in entries()) == ["b.pb.10", "c.pb.10"]
    Path("file").touch()
    monkeypatch.setenv("TRAINER_CACHE", "file")
    add("d", 10)
