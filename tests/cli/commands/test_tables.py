"""Tables from training to predictions and exports."""

import io
import json
import shutil

import keras
import numpy as np
import pandas as pd
import pytest
import tensorflow as tf

import trainer
from tests.support import ROOT, largest_difference, saved_weights
from trainer.cli.main import main

QUICK = ["--model=mlp", "--model_args=hidden=8", "--xla=off", "--steps=20", "--test_split=0.2"]


@pytest.fixture(autouse=True)
def own_cache(tmp_path, monkeypatch):
    monkeypatch.setenv("TRAINER_CACHE", str(tmp_path / "cache"))


def houses(rows=120, seed=0):
    random = np.random.default_rng(seed)
    days = pd.Timestamp("2020-01-01") + pd.to_timedelta(random.integers(900, size=rows), "D")
    area = random.uniform(30, 200, rows).round(1)
    return pd.DataFrame(
        {
            "owner": [f"Owner, No. {row}" for row in range(rows)],
            "Floor area": np.where(random.random(rows) < 0.1, np.nan, area),
            "town": random.choice(["Oslo", "Zürich", "Rome", ""], rows),
            "sold": days.strftime("%d/%m/%Y"),
            "built": (days - pd.Timedelta(days=4000)).strftime("%Y%m%d").astype(int),
            "kind": np.where(area > 100, "house", "flat"),
            "price": (area * 4000 + random.normal(0, 9000, rows)).round(),
        }
    )


def predictions(run, path, capsys):
    capsys.readouterr()
    assert main(["predict", str(run), f"--dataset={path}"]) == 0
    return pd.read_csv(io.StringIO(capsys.readouterr().out))


@pytest.mark.slow
def test_predict_load_and_exports_agree_on_raw_rows(tmp_path, capsys):
    run, data = tmp_path / "run", tmp_path / "houses.csv"
    houses().to_csv(data, index=False)
    assert main([*QUICK, f"--dataset={data}", "--label_column=price,kind", f"--run_dir={run}"]) == 0
    assert "column owner: not used" in capsys.readouterr().err
    final = json.loads((run / "summary.json").read_text())["eval"]

    new = houses(4, seed=1).drop(columns=["owner", "kind", "price"])
    new.loc[0, ["town", "Floor area", "sold"]] = "Atlantis", np.nan, ""
    new.loc[1, "sold"] = "2021-03-04"
    new[new.columns[::-1]].to_parquet(tmp_path / "new.parquet")
    wanted = predictions(run, tmp_path / "new.parquet", capsys)
    assert set(wanted["kind_class_name"]) <= {"flat", "house"}
    assert wanted["price_prediction"].between(5e4, 1e6).all()

    raw = {
        name: tf.constant(column.tolist(), tf.float64 if column.dtype.kind in "if" else tf.string)
        for name, column in new.items()
    }
    for name in ("saved", "model.keras"):
        assert main(["export", str(run), f"--output={tmp_path / name}"]) == 0
    for prices in (
        trainer.load(run)(raw)["price"][:, 0],
        tf.saved_model.load(str(tmp_path / "saved"))(raw)["price_prediction"],
        keras.saving.load_model(tmp_path / "model.keras")(raw)["price_prediction"],
    ):
        np.testing.assert_allclose(prices, wanted["price_prediction"], rtol=1e-5)

    capsys.readouterr()
    assert main(["eval", str(run), "--json"]) == 0
    assert json.loads(capsys.readouterr().out)["eval"] == pytest.approx(final, rel=1e-5)
    assert main(["eval", str(run), f"--test_dataset={data}", "--json"]) == 0
    rmse = json.loads(capsys.readouterr().out)["eval"]["price_rmse"]
    errors = predictions(run, data, capsys)["price_prediction"] - houses()["price"]
    assert rmse == pytest.approx(np.sqrt(np.mean(errors**2)), rel=1e-4)


def test_runs_of_the_first_release_resume_on_the_inputs_that_they_had(tmp_path, monkeypatch):
    """The fixture was written by the first release. Never write it again."""
    fixture = shutil.copytree(ROOT / "tests/runs/format_1_table", tmp_path / "fixture")
    monkeypatch.chdir(fixture)
    flags = ["--model=mlp", "--model_args=hidden=4", "--dataset=table.csv", "--xla=off"]
    flags += ["--steps=8", "--batch_size=8", "--test_split=0.2", "--optimizer=adam"]
    assert main([*flags, "--run_dir=run", "--stop_after=6"]) == 0
    assert main([*flags, "--run_dir=run"]) == 0
    with np.load("weights.npz") as unbroken:
        for path, value in saved_weights(fixture / "run").items():
            np.testing.assert_allclose(value, unbroken[path], rtol=1e-4, atol=0)
    assert main(["eval", "run"]) == 0
    assert trainer.load("run").name == "mlp"


@pytest.mark.slow
def test_a_regression_resumes_exactly_and_is_the_same_on_two_towers(tmp_path):
    houses().to_csv(data := tmp_path / "houses.csv", index=False)
    flags = [*QUICK, f"--dataset={data}", "--label_column=price"]
    assert main([*flags, f"--run_dir={tmp_path}/whole"]) == 0
    assert main([*flags, f"--run_dir={tmp_path}/broken", "--stop_after=7"]) == 0
    assert main([f"--config={tmp_path}/broken/flags.cfg", f"--run_dir={tmp_path}/broken"]) == 0
    assert main([*flags, f"--run_dir={tmp_path}/two", "--strategy=mirrored", "--towers=2"]) == 0
    whole = saved_weights(tmp_path / "whole")
    assert largest_difference(whole, saved_weights(tmp_path / "broken")) == 0
    assert largest_difference(whole, saved_weights(tmp_path / "two")) < 1e-5
    assert main([*flags, f"--run_dir={tmp_path}/whole", "--split_seed=1"]) == 2


@pytest.mark.parametrize(
    "precision",
    ["float32", *(pytest.param(p, marks=pytest.mark.slow) for p in ("mixed_float16", "float64"))],
)
def test_a_table_of_numbers_is_exported_as_one_matrix(precision, tmp_path, capsys):
    run, frame = tmp_path / "run", houses()[["Floor area", "price", "kind"]]
    flags = {"model_args": {"hidden": 8}, "steps": 5, "xla": "off", "precision": precision}
    flags |= {"dataset": frame, "label_column": "kind", "run_dir": str(run)}
    trainer.train(trainer.Config(model="mlp", **flags))
    frame.to_excel(tmp_path / "new.xlsx", index=False)
    wanted = predictions(run, tmp_path / "new.xlsx", capsys)["probability:house"]
    assert main(["export", str(run), f"--output={tmp_path}/model.keras"]) == 0
    rows = frame[["Floor area", "price"]].to_numpy()
    found = keras.saving.load_model(tmp_path / "model.keras")(rows)["probabilities"][:, 1]
    np.testing.assert_allclose(found, wanted, atol=2e-3)
    assert trainer.load(run).predict(rows, verbose=0).shape == (len(rows), 2)
