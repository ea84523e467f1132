import subprocess
import sys
import zipfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
from trainer.input.sources import cache

from tests.support import ROOT
from trainer.base.errors import UsageError
from trainer.base.files import cache_root


@pytest.fixture
def source(tmp_path):
    (tmp_path / "source").write_text("one")
    return tmp_path / "source"


def test_an_entry_is_built_once_and_replaced_when_its_file_changes(source):
    builds = []

    def build(folder):
        builds.append(folder)
        return {"text": source.read_text()}

    with ThreadPoolExecutor(3) as pool:
        entries = list(pool.map(lambda _: cache.cached("kind", [source], None, build), range(3)))
    assert len(builds) == 1 and entries == [(entries[0][0], {"text": "one"})] * 3
    source.write_text("two")
    assert cache.cached("kind", [source], None, build)[1] == {"text": "two"}
    assert not entries[0][0].exists()


def test_an_entry_that_another_process_reads_stays_until_that_has_ended(source):
    code = (
        "import sys, pathlib; from trainer.input.sources import cache; "
        "print(cache.cached('kind', [pathlib.Path(sys.argv[1])], None, lambda _: {})[0], "
        "flush=True); sys.stdin.read()"
    )
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    with subprocess.Popen([sys.executable, "-c", code, source], cwd=ROOT, **pipes) as reader:
        first = Path(reader.stdout.readline().strip())
        source.write_text("two")
        cache.cached("kind", [source], None, lambda _: {})
        assert (first / "entry.json").exists()
    source.write_text("three")
    cache.cached("kind", [source], None, lambda _: {})
    assert not first.exists()


@pytest.mark.parametrize("damage", [b"", b'{"machine": "a', b"\xff\0\0", b"{}", b"null"])
def test_a_damaged_entry_is_built_again(damage, source):
    folder, _ = cache.cached("kind", [source], None, lambda folder: {"build": 1})
    (folder / "entry.json").write_bytes(damage)
    for build in (2, 3):
        entry = cache.cached("kind", [source], None, lambda _, build=build: {"build": build})
        assert entry == (folder, {"build": 2})


def test_an_interrupted_build_leaves_nothing(source):
    def build(folder):
        (folder / "half").write_text("...")
        raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        cache.cached("kind", [source], None, build)
    assert not [path for path in (cache_root() / "data").iterdir() if path.is_dir()]


def test_a_cache_that_cannot_be_written_is_named(source, monkeypatch):
    monkeypatch.setenv("TRAINER_CACHE", str(source / "under a file"))
    with pytest.raises(UsageError, match="Set TRAINER_CACHE"):
        cache.cached("kind", [source], None, lambda folder: {})


def test_an_archive_stays_in_its_folder(tmp_path, refusal):
    with zipfile.ZipFile(tmp_path / "a.zip", "w") as archive:
        archive.writestr("../a.csv", "text,label\na,0\n")
    assert "outside its own folder" in refusal(tmp_path / "a.zip")
