"""Trains `mlp` on tables with no flag but the label, beside scikit-learn on the same split.

    python -m benchmarks.tables [NAME ...]

The pipelines fill gaps, standardise numbers and one-hot categories. A score is the accuracy, or R²
for a regression, in points.
"""

import contextlib
import io
import os
import sys
import tempfile
import warnings
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
from sklearn import compose, datasets, impute, linear_model, neural_network, preprocessing
from sklearn.model_selection import train_test_split
from sklearn.pipeline import make_pipeline

import trainer

BUNDLED = ("iris", "wine", "breast_cancer", "digits", "diabetes")
REGRESSIONS = ("diabetes", "prices", "curved")


def generated(name: str, rows: int) -> pd.DataFrame:
    """Categories, gaps, and scales from a millionth to a billion."""
    random = np.random.default_rng(0)
    numbers = random.normal(size=(rows, 5))
    town, job = random.integers(12, size=rows), random.integers(4, size=rows)
    score = numbers @ [1, -1, 0.5, 0.8, 0] + random.normal(size=12)[town] + (job == 2) * 1.5
    score += 0.5 * numbers[:, 0] * (job == 1) + random.normal(0, 0.5, rows)
    numbers[:, 3] = np.exp(numbers[:, 3])
    numbers = numbers * [1e-6, 1, 1e4, 1e9, 30] + [0, 1e6, 0, 0, 50]
    numbers[random.random(numbers.shape) < 0.05] = np.nan
    frame = pd.DataFrame(numbers, columns=[*"abcde"])
    frame["town"] = pd.Series([f"town {number}" for number in town]).mask(random.random(rows) < 0.1)
    frame["job"] = np.array(["clerk", "cook", "nurse", "pilot"])[job]
    if name == "prices":
        return frame.assign(target=(250_000 + 40_000 * score).round())
    return frame.assign(target=np.where(score > 0.5, "yes", "no"))


def table(name: str) -> pd.DataFrame:
    if name in BUNDLED:
        return getattr(datasets, f"load_{name}")(as_frame=True).frame
    if name == "curved":
        inputs, targets = datasets.make_friedman1(800, noise=1, random_state=0)
        return pd.DataFrame(inputs).add_prefix("x").assign(target=targets)
    return generated(name, 900 if name == "small" else 10_000)


def reference(model: Any, train: pd.DataFrame, test: pd.DataFrame) -> float:
    columns = compose.make_column_transformer(
        (
            make_pipeline(impute.SimpleImputer(), preprocessing.StandardScaler()),
            compose.make_column_selector(dtype_include="number"),
        ),
        remainder=preprocessing.OneHotEncoder(handle_unknown="ignore", sparse_output=False),
    )
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # The perceptrons stop before they converge.
        fitted = make_pipeline(columns, model).fit(train.drop(columns="target"), train["target"])
    return fitted.score(test.drop(columns="target"), test["target"])


def ours(train: pd.DataFrame, test: pd.DataFrame, folder: Path) -> float:
    train.to_csv(folder / "a.csv", index=False)
    test.to_csv(folder / "b.csv", index=False)
    files = {"dataset": str(folder / "a.csv"), "test_dataset": str(folder / "b.csv")}
    with contextlib.redirect_stdout(io.StringIO()), contextlib.redirect_stderr(io.StringIO()):
        config = trainer.Config(
            model="mlp", label_column="target", run_dir=str(folder / "run"), **files
        )
        scores = trainer.train(config)["eval"]
    if "accuracy" in scores:
        return scores["accuracy"]
    return 1 - scores["rmse"] ** 2 / test["target"].var(ddof=0)


def main() -> None:
    print("| Table | Test rows | mlp | Linear | scikit-learn's MLP |\n|---|---|---|---|---|")
    for name in sys.argv[1:] or (*BUNDLED, "small", "large", "prices", "curved"):
        frame, is_regression = table(name), name in REGRESSIONS
        strata = None if is_regression else frame["target"]
        train, test = train_test_split(frame, test_size=0.25, random_state=0, stratify=strata)
        models = [
            linear_model.LogisticRegression(max_iter=1000),
            neural_network.MLPClassifier(random_state=0),
        ]
        if is_regression:
            scaled = compose.TransformedTargetRegressor(
                neural_network.MLPRegressor(random_state=0),
                transformer=preprocessing.StandardScaler(),
            )
            models = [linear_model.Ridge(), scaled]
        with tempfile.TemporaryDirectory() as folder:
            os.environ["TRAINER_CACHE"] = folder
            scores = [ours(train, test, Path(folder))]
        scores += [reference(model, train, test) for model in models]
        cells = " | ".join(f"{100 * score:.1f}" for score in scores)
        print(f"| {name} | {len(test):,} | {cells} |", flush=True)


if __name__ == "__main__":
    main()
