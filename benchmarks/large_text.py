"""Takes a file like Quora's Insincere Questions from its CSV to text_classifier's first step.

    python -m benchmarks.large_text [--rows 1306122] [--config text_embedding_on_cpu]

It measures a tenth of the rows and then all of them, each in a new process with an empty cache.
It exits with 1 unless the time grows linearly and the peak memory is under 3 GB.
"""

import argparse
import contextlib
import io
import itertools
import multiprocessing
import os
import resource
import sys
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

from trainer.input.loading import open_data

from benchmarks.large_csv import write
from trainer import Config
from trainer.devices.startup import load_tensorflow

MOST_MB = 3000
MOST_GROWTH = 1.5  # of the time a row, from the small file to the large one


def measure(path: Path, flags: dict[str, str]) -> tuple[list[float], float]:
    """Seconds to read the file, to encode it into resident data, and for a step; and peak MB."""
    os.environ["TRAINER_CACHE"] = str(path.with_suffix(".cache"))
    load_tensorflow()
    from trainer.assembly.experiment import Experiment
    from trainer.assembly.runtime import open_runtime

    config = Config(model="text_classifier", dataset=str(path), input="resident", **flags)
    marks = [time.perf_counter()]
    with contextlib.redirect_stdout(io.StringIO()), contextlib.redirect_stderr(io.StringIO()):
        config, data = open_data(config)
        marks.append(time.perf_counter())
        with (
            open_runtime(config) as site,
            contextlib.closing(Experiment(site, data)) as run,
        ):
            for split in run.held_out.values():
                next(split.chunks(1))  # held-out texts would wait for the first evaluation
            marks.append(time.perf_counter())
            run.advance(1)
            marks.append(time.perf_counter())
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    seconds = [later - earlier for earlier, later in itertools.pairwise(marks)]
    return seconds, peak / 1e6 if sys.platform == "darwin" else peak * 1024 / 1e6


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rows", type=int, default=1_306_122)
    parser.add_argument("--config", help="a preset")
    flags = vars(parser.parse_args())
    most, paces = flags.pop("rows"), []
    print("| Rows | File MB | Read s | Encode s | First step s | µs a row | Peak MB |")
    print("|---|---|---|---|---|---|---|")
    with tempfile.TemporaryDirectory() as folder:
        for rows in (most // 10, most):
            write(path := Path(folder) / f"questions_{rows}.csv", rows)
            with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
                seconds, peak = pool.submit(measure, path, flags).result()
            paces.append(1e6 * sum(seconds) / rows)
            times = " | ".join(f"{part:.1f}" for part in seconds)
            megabytes = path.stat().st_size / 1e6
            print(f"| {rows:,} | {megabytes:.0f} | {times} | {paces[-1]:.0f} | {peak:.0f} |")
    growth = paces[1] / paces[0]
    met = growth <= MOST_GROWTH and peak < MOST_MB
    print(
        f"\n{'Met' if met else 'Missed'}: the time a row grew {growth:.2f} times (at most "
        f"{MOST_GROWTH}), and the peak was {peak:.0f} MB (under {MOST_MB})."
    )
    return 0 if met else 1


if __name__ == "__main__":
    sys.exit(main())
