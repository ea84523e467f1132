"""Builds CSV files like Quora's Insincere Questions, and measures how they load.

    python -m benchmarks.large_csv [--rows 1306122]

It measures a tenth of the rows and then all of them, each start in a process of its own, so the
table shows how time and memory grow with the file. A second table does the same for width.
"""

import argparse
import contextlib
import csv
import io
import multiprocessing
import os
import random
import resource
import statistics
import sys
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import numpy as np
from trainer.input.sources import Request, open_dataset

from trainer.data import Split


def write(path: Path, rows: int) -> None:
    """Questions of 13 words on average, some with commas, quotes or accents; 6% are positive."""
    draw = random.Random(0)
    words = ["".join(draw.choices("etaoinshrdlu", k=draw.randint(2, 7))) for _ in range(2000)]
    words += ["well,"] * 30 + ['"so"', "café"] * 3
    with path.open("w", newline="", encoding="utf-8") as file:
        writer = csv.writer(file)
        writer.writerow(["qid", "question_text", "target"])
        for _ in range(rows):
            question = " ".join(draw.choices(words, k=draw.randint(4, 22))) + "?"
            writer.writerow([f"{draw.getrandbits(80):020x}", question, int(draw.random() < 0.0619)])


def write_numbers(path: Path, rows: int, columns: int) -> None:
    random = np.random.default_rng(0)
    with path.open("w") as file:
        file.write(",".join([*(f"x{column}" for column in range(columns)), "label"]) + "\n")
        some = [",".join(map(str, row)) for row in random.normal(size=(100, columns)).round(4)]
        file.writelines(f"{some[row % 100]},{row % 2}\n" for row in range(rows))


def measure_apart(path: Path, rows: int) -> tuple[float, float, float]:
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(measure, path, rows).result()


def measure(path: Path, rows: int) -> tuple[float, float, float]:
    """CPU seconds to open, ms for 128 random rows, and peak MB after reading every row."""
    start = time.process_time()
    with contextlib.redirect_stderr(io.StringIO()):
        train = open_dataset(Request(str(path))).train
    opening = time.process_time() - start
    assert isinstance(train, Split)
    takes = []
    for batch in np.random.default_rng(0).integers(0, rows, (100, 128)):
        start = time.perf_counter()
        train.take(batch)
        takes.append(time.perf_counter() - start)
    if (read := sum(len(chunk.inputs) for chunk in train.chunks())) != rows:
        raise RuntimeError(f"read {read} of {rows} rows")
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    return (
        opening,
        1e3 * statistics.median(takes),
        peak / (1e6 if sys.platform == "darwin" else 1e3),
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rows", type=int, default=1_306_122)
    most = parser.parse_args().rows
    print("| Rows | File MB | Start | Open s | µs a row | 128 rows ms | Peak MB |")
    print("|---|---|---|---|---|---|---|")
    with tempfile.TemporaryDirectory() as folder:
        os.environ["TRAINER_CACHE"] = folder
        for rows in (most // 10, most):
            write(path := Path(folder) / f"questions_{rows}.csv", rows)
            for start in ("first", "cached"):
                opening, take, peak = measure_apart(path, rows)
                print(
                    f"| {rows:,} | {path.stat().st_size / 1e6:.0f} | {start} | {opening:.2f} "
                    f"| {1e6 * opening / rows:.2f} | {take:.2f} | {peak:.0f} |"
                )
        print("\n| Rows | Columns of numbers | Open s | ns a cell | Peak MB |")
        print("|---|---|---|---|---|")
        for rows, columns in ((most // 10, 10), (most, 10), (200, 5000), (200, 20000)):
            write_numbers(path := Path(folder) / f"numbers_{rows}_{columns}.csv", rows, columns)
            opening, _, peak = measure_apart(path, rows)
            each = 1e9 * opening / (rows * columns)
            print(f"| {rows:,} | {columns:,} | {opening:.2f} | {each:.0f} | {peak:.0f} |")


if __name__ == "__main__":
    main()
