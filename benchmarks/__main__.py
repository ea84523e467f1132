"""Measures every figure of docs/performance.md, one benchmark after another.

Each one's output is kept in build/benchmarks/NAME.txt. One that has its file is not run again,
unless it is named, so the same command goes on after an interruption.
"""

import argparse
import fnmatch
import shlex
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from benchmarks.racing import ROOT, hardware

_STEPS = "benchmarks.steps --peers_python={peers}"
_FINE_TUNING = "benchmarks.fine_tuning --peers_python={peers}"
_TRAIN = "trainer --data_dir={data} --run_dir={runs}/"
_FASHION = "--dataset=fashion_mnist --model=examples"
# Each is some arguments of `python -m`, in the page's order.
COMMANDS = {
    "steps": [f"{_STEPS} --inputs --in_place"],
    "in_place": [f"{_STEPS} --peers --inputs"],
    "pipeline_feed": ["benchmarks.pipeline_feed --rounds=6 --epochs=6"],
    "input_modes": [f"{_STEPS} --peers --in_place"],
    "distilgpt2": [f"{_FINE_TUNING} --compiled"],
    "smollm2": [
        f"{_FINE_TUNING} --model=HuggingFaceTB/SmolLM2-135M-Instruct --steps=20 --batch_size=2"
    ],
    "time_to_accuracy": [
        "benchmarks.time_to_accuracy --data_dir={data} --precision=float32 "
        "--plot=build/benchmarks/time-to-accuracy.png",
        "benchmarks.time_to_accuracy --data_dir={data} --presets=cifar86",
    ],
    "time_to_loss": [
        "benchmarks.time_to_loss --dataset={data}/tiny_shakespeare.txt --peers_python={peers}"
    ],
    "published_loss": ["benchmarks.peers.published_loss {data}/tiny_shakespeare.txt"],
    "ordered": ["benchmarks.ordered speed"],
    **{
        f"large_{part}": [f"benchmarks.large_models {part}"]
        for part in ("pipeline", "workers", "remat", "activations")
    },
    **{
        f"mesh_{part}": [f"benchmarks.mesh {part}"]
        for part in ("weights", "shares", "speed", "resume")
    },
    "mesh_kills": ["benchmarks.mesh_kills"],
    "tuning": [
        "benchmarks.tuning "
        "--only=towers,threads,xla,strategy,variables,reduce,buckets,pipeline,remat"
    ],
    **{
        name: [f"trainer sweep --config={name} --seeds=1 --run_dir={{runs}}/sweep"]
        for name in ("sweep_input", "sweep_precision", "sweep_strategies")
    },
    **{
        f"scaling_{part}": [f"benchmarks.scaling {part} --data_dir={{data}}"]
        for part in ("start", "memory", "data")
    },
    "first_step": ["benchmarks.first_step --models resnet50 --rounds=1"],
    "second_start": ["benchmarks.second_start"],
    "large_csv": ["benchmarks.large_csv"],
    "tables": ["benchmarks.tables"],
    "text": [
        "benchmarks.text_embeddings {data}/SMSSpamCollection --vectors={data}/glove.6B.50d.10k.zip "
        "--encoder=hf:sentence-transformers/all-MiniLM-L6-v2"
    ],
    "rbm": ["benchmarks.rbm --data_dir={data}"],
    "research": [
        f"{_TRAIN}teacher {_FASHION}/distillation.py:convnet",
        f"{_TRAIN}alone {_FASHION}/distillation.py:perceptron",
        f"{_TRAIN}student {_FASHION}/distillation.py:build --model_args=teacher={{runs}}/teacher",
        f"{_TRAIN}gan {_FASHION}/wgan_gp.py:build",
        "benchmarks.research gan {runs}/gan --classifier={runs}/teacher --data_dir={data}",
        f"{_TRAIN}simclr {_FASHION}/simclr.py:build --towers=2",
        "benchmarks.research simclr {runs}/simclr --data_dir={data}",
    ],
    "cifar_cnn": [f"{_TRAIN}run --model=cifar_cnn --towers=2"],
    "cifar94": [f"{_TRAIN}run --config=cifar94 --towers=2"],
    "cifar_cnn_original": [f"{_TRAIN}run --config=cifar_cnn_original --towers=2 --precision=auto"],
}
RESULTS = ROOT / "build" / "benchmarks"


def measure(commands: list[str], result: Path, **places: object) -> bool:
    """Whether all succeeded. If one fails, what they printed is beside `result`, as a .log."""
    log = result.with_suffix(".log")
    with log.open("w", buffering=1) as output, tempfile.TemporaryDirectory() as runs:
        print(hardware(), file=output)
        for command in commands:
            arguments = [part.format(runs=runs, **places) for part in command.split()]
            print(f"$ python -m {shlex.join(arguments)}", file=output)
            python = places["peers"] if command.startswith("benchmarks.peers.") else sys.executable
            done = subprocess.run(
                [str(python), "-m", *arguments], cwd=ROOT, stdout=output, stderr=output
            )
            if done.returncode:
                return False
    log.replace(result)
    return True


def main() -> None:
    parser = argparse.ArgumentParser("python -m benchmarks", description=__doc__)
    parser.add_argument("names", nargs="*", help=f"or patterns of them: {', '.join(COMMANDS)}")
    parser.add_argument(
        "--data_dir",
        type=Path,
        required=True,
        help="a folder with CIFAR-10, Fashion-MNIST, tiny_shakespeare.txt, SMSSpamCollection and "
        "glove.6B.50d.10k.zip",
    )
    parser.add_argument(
        "--peers_python",
        type=Path,
        required=True,
        help="an interpreter with torch, jax, transformers and peft. The races give it the "
        "system's libjemalloc2",
    )
    options = parser.parse_args()
    if unknown := [each for each in options.names if not fnmatch.filter(COMMANDS, each)]:
        parser.error(f"no benchmark is named {unknown[0]}. --help lists them.")
    names = [name for each in options.names for name in fnmatch.filter(COMMANDS, each)]
    names = names or [name for name in COMMANDS if not (RESULTS / f"{name}.txt").exists()]
    places = {"data": options.data_dir.absolute(), "peers": options.peers_python.absolute()}
    RESULTS.mkdir(parents=True, exist_ok=True)
    failed = []
    for name in names:
        started = time.monotonic()
        if not measure(COMMANDS[name], RESULTS / f"{name}.txt", **places):
            failed.append(f"{RESULTS / name}.log")
        print(f"{name}: {time.monotonic() - started:.0f} s", flush=True)
    if failed:
        sys.exit(f"These failed, and their logs say why: {', '.join(failed)}")


if __name__ == "__main__":
    main()
