"""Writes run folders with no TensorFlow. As a script it stands in for `python -m trainer`.

The script's accuracy is the learning rate plus a hundredth of the seed. A learning rate of 0.13
fails, and one of 0.14 is killed. While the file `hold` exists it waits, as a long run would, and
saves on SIGTERM; if that file says `deaf` it ignores SIGTERM. With a file `edited`, the run records
the hash of another model.
"""

import json
import os
import signal
import subprocess
import sys
import time
from pathlib import Path


def write_run(path, flags, test=(0.5,), validation=None, data=None, source="a" * 64, **summary):
    """`test` and `validation` are the accuracies of the evaluations, ten steps apart."""
    path = Path(path)
    path.mkdir(parents=True, exist_ok=True)
    records = []
    for index in range(len(test or validation or [0])):
        record = {"step": 10 * (index + 1), "loss": 1 / (index + 1), "train_seconds": index + 1.0}
        for key, curve in (("eval", test), ("validation", validation)):
            if curve:
                value = curve[index]
                record[key] = {"examples": 50, "loss": value and 1 - value, "accuracy": value}
        records.append(record)
    last = records[-1]
    description = {
        "format_version": 1,
        "data": {"name": "toy", "examples": 100, "fingerprint": data or {"train": "t"}},
        "versions": {"tensorflow": "2.22"},
        "model_sha256": source,
    }
    summary = {
        "format_version": 1,
        "status": "finished",
        "step": last["step"],
        "step_ms": 2.0,
        "train_seconds": 3.0,
        "peak_memory_mb": 500.0,
        "eval": last.get("eval") or last.get("validation") or {},
        "eval_split": "test" if test else "validation" if validation else None,
        "validation": last.get("validation"),
    } | summary
    flags = {"model": "mlp", "seed": 0} | flags
    (path / "run.json").write_text(json.dumps(description))
    (path / "flags.cfg").write_text("".join(f"--{k}={v}\n" for k, v in flags.items()))
    (path / "metrics.jsonl").write_text("".join(json.dumps(r) + "\n" for r in records))
    (path / "summary.json").write_text(json.dumps(summary))
    return path


def main():
    flags = dict(argument[2:].split("=", 1) for argument in sys.argv[1:])
    start = {"flags": dict(flags), "pids": [os.getpid()]}
    start["cards"] = os.environ.get("CUDA_VISIBLE_DEVICES")
    start["cores"] = sorted(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else []
    path, rate, hold = flags.pop("run_dir"), float(flags.get("learning_rate", 0.5)), Path("hold")
    flags.pop("config", None)
    stops = []
    if hold.exists():
        deaf = hold.read_text() == "deaf"
        signal.signal(signal.SIGTERM, signal.SIG_IGN if deaf else lambda *_: stops.append(1))
        start["pids"].append(subprocess.Popen(["sleep", "60"]).pid)  # as a worker would be
    with open("starts.jsonl", "a") as file:
        file.write(json.dumps(start) + "\n")
    if rate == 0.13 and not Path("mended").exists():
        print("some output\nerror: Step 3: the loss is not finite.", file=sys.stderr)
        return 1
    if rate == 0.14:
        os.kill(os.getpid(), signal.SIGKILL)
    deadline = time.monotonic() + 60
    while hold.exists() and not stops and time.monotonic() < deadline:
        time.sleep(0.02)
    status = "interrupted" if stops else "finished"
    source = "a" * 64 if Path("edited").exists() else None
    write_run(path, flags, [rate + int(flags["seed"]) / 100], source=source, status=status)
    return 128 + signal.SIGTERM if stops else 0


if __name__ == "__main__":
    sys.exit(main())
