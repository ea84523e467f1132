"""`python -m benchmarks`, with commands that take no time."""

import importlib.util
import sys

import pytest

from benchmarks import __main__ as benchmarks


@pytest.fixture
def run(monkeypatch, tmp_path):
    commands = {"good": ["json.tool {data}/a.json"], "bad": ["json.tool {data}/b.json"]}
    monkeypatch.setattr(benchmarks, "COMMANDS", commands)
    monkeypatch.setattr(benchmarks, "RESULTS", tmp_path)

    def run(*names):
        argv = ["benchmarks", *names, f"--data_dir={tmp_path}", "--peers_python=none"]
        monkeypatch.setattr(sys, "argv", argv)
        benchmarks.main()

    return run


def test_it_goes_on_with_what_has_no_result_and_repeats_what_is_named(run, tmp_path):
    (tmp_path / "a.json").write_text('"first"')
    with pytest.raises(SystemExit, match=r"bad\.log"):
        run()
    assert not (tmp_path / "bad.txt").exists()
    for name in "ab":
        (tmp_path / f"{name}.json").write_text('"second"')
    run()
    assert '"first"' in (tmp_path / "good.txt").read_text()
    assert '"second"' in (tmp_path / "bad.txt").read_text()
    run("g*")
    assert '"second"' in (tmp_path / "good.txt").read_text()


def test_each_command_names_a_module():
    modules = {each.split()[0] for commands in benchmarks.COMMANDS.values() for each in commands}
    assert all(map(importlib.util.find_spec, modules))
