"""Fine-tunes a pretrained model here and in `transformers` with `peft`, on the same random tokens.

Each side is a process of its own, in float32 with AdamW and no dropout. It imports its libraries,
loads the model, takes the steps, and saves the weights and the optimizer's state.
"""

import argparse
import json
import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np

from benchmarks.racing import ROOT, UNCACHED, hardware
from trainer.base.console import table
from trainer.run_folder import records

_RATE, _RANK = 0.00005, 8


def batches(steps: range, folder: str) -> Iterator[tuple[np.ndarray, np.ndarray]]:
    tokens = np.load(Path(folder, "tokens.npy"))
    for step in steps:
        yield tokens[step - 1, :, :-1], tokens[step - 1, :, 1:]


def _timed(command: list[str]) -> dict[str, float]:
    started = time.perf_counter()
    process = subprocess.Popen(command, cwd=ROOT, env=UNCACHED, stdout=subprocess.DEVNULL)
    _, status, usage = os.wait4(process.pid, 0)
    if status:
        raise SystemExit(f"{' '.join(command)} failed.")
    return {"seconds": time.perf_counter() - started, "peak": usage.ru_maxrss / 2**20}


def _ours(options: argparse.Namespace, folder: Path, rank: int) -> dict[str, Any]:
    run = folder / f"run_{rank}"
    flags = {
        "model": f"hf:{options.model}",
        "model_args": "dropout=0",
        "dataset": f"{__file__}:batches",
        "dataset_args": f"folder={folder}",
        "batch_size": options.batch_size,
        "steps": options.steps,
        "learning_rate": _RATE,
        "lr_schedule": "constant",
        "log_every": 1,
        "run_dir": run,
    } | ({"lora": rank} if rank else {})
    found = _timed([sys.executable, "-m", "trainer", *(f"--{k}={v}" for k, v in flags.items())])
    each = records.read(run)
    return found | {"losses": [r["loss"] for r in each], "step_ms": [r["step_ms"] for r in each]}


def _theirs(options: argparse.Namespace, folder: Path, rank: int, compiled: bool) -> dict[str, Any]:
    job = {
        "model": options.model,
        "folder": str(folder),
        "rank": rank,
        "compiled": compiled,
        "rate": _RATE,
    }
    found = _timed([options.peers_python, "benchmarks/peers/fine_tune_torch.py", json.dumps(job)])
    return found | json.loads((folder / "peer.json").read_text())


def _first_logits(model: str, tokens: np.ndarray) -> np.ndarray:
    from trainer.models.hub import causal

    from trainer import DataSpec

    shape = tokens.shape[1:]
    return causal.build(DataSpec(shape, None, "int64", shape), f"hf:{model}").model(tokens).numpy()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--peers_python", required=True, help="one with transformers and peft")
    parser.add_argument("--model", default="distilbert/distilgpt2")
    parser.add_argument("--steps", type=int, default=10)
    parser.add_argument("--batch_size", type=int, default=4)
    parser.add_argument("--context", type=int, default=128)
    parser.add_argument("--compiled", action="store_true", help="also under torch.compile")
    options = parser.parse_args()
    shape = options.steps, options.batch_size, options.context + 1
    tokens, rows = np.random.default_rng(0).integers(300, 3000, shape), []
    with tempfile.TemporaryDirectory() as name:
        np.save((folder := Path(name)) / "tokens.npy", tokens)
        for rank, kind in ((0, "full"), (_RANK, "LoRA")):
            sides = {"trainer": _ours(options, folder, rank)}
            sides["transformers"] = _theirs(options, folder, rank, False)
            if options.compiled:
                sides["transformers, compiled"] = _theirs(options, folder, rank, True)
            for side, own in sides.items():
                # Each side draws its adapters' first values itself.
                gap = np.abs(np.subtract(own["losses"], sides["trainer"]["losses"])).max()
                figures = np.median(own["step_ms"][2:]), own["seconds"], own["peak"]
                rows.append(
                    [
                        f"{side}, {kind}",
                        *(f"{n:.4g}" for n in figures),
                        "" if rank else f"{gap:.1g}",
                    ]
                )
        wanted = np.load(folder / "logits.npy")
    print(
        f"{hardware()}. {options.model}, {options.steps} steps of {shape[1]} x {options.context}."
    )
    print(table([["", "ms a step", "s in all", "peak GB", "loss apart by"], *rows]))
    gap = np.abs(_first_logits(options.model, tokens[0, :1, :-1]) - wanted).max()
    print(f"The first logits, of up to {np.abs(wanted).max():.3g}, are apart by {gap:.2g}.")


if __name__ == "__main__":
    main()
