import os
import shutil
import subprocess
import sys
import zipfile

import pytest

from tests.support import ROOT


@pytest.mark.slow
def test_the_wheel_has_one_import_name_and_runs_beside_a_user_s_own_files(tmp_path):
    source, site, work = tmp_path / "source", tmp_path / "site", tmp_path / "work"
    folders = ["trainer", "models", "input", "configs"]
    for name in folders:
        shutil.copytree(ROOT / name, source / name, ignore=shutil.ignore_patterns("__pycache__"))
    expected = {
        path.relative_to(source / "trainer" if name == "trainer" else source).as_posix()
        for name in folders
        for path in (source / name).rglob("*")
        if path.is_file()
    }
    for name in ("pyproject.toml", "README.md"):
        shutil.copy(ROOT / name, source)
    subprocess.run(
        [sys.executable, "-m", "build", "--wheel", "--no-isolation"],
        cwd=source,
        check=True,
        capture_output=True,
    )
    with zipfile.ZipFile(next((source / "dist").glob("*.whl"))) as wheel:
        assert {name for name in wheel.namelist() if ".dist-info/" not in name} == {
            f"trainer/{name}" for name in expected
        }
        wheel.extractall(site)
    assert "trainer = trainer.cli.main:run" in next(site.glob("*/entry_points.txt")).read_text()

    (work / "configs").mkdir(parents=True)
    for name in ("models.py", "input.py"):
        (work / name).write_text("raise SystemExit('a file of the user was imported')")
    command = [
        sys.executable,
        "-m",
        "trainer",
        "--config=cifar_cnn_original",
        "--dataset=fashion_sample",
        "--towers=2",
        "--steps=2",
    ]
    done = subprocess.run(
        command,
        cwd=work,
        env=os.environ | {"PYTHONPATH": str(site)},
        capture_output=True,
        text=True,
    )
    assert (done.returncode, done.stderr) == (0, "")
    assert len(list(work.glob("runs/*/report.html"))) == 1
