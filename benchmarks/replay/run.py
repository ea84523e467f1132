"""Checks an exported step against TensorFlow's weights, and then times it beside PyTorch.

    python -m benchmarks.replay.run runs/replay.npz

It needs NumPy, JAX and PyTorch. It exits with 1, and times nothing, if a check fails.
"""

import argparse
import os
import statistics
import sys
import zipfile
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from . import check, timing
from .bundle import FED, FLOAT32, MIXED, RESIDENT, Bundle
from .contender import Contender

TARGET_MS, TARGET_BATCH = 2.7, 1024
PEERS = ("eager", "compiled", "eager+graph", "compiled+graph")


class Entry(NamedTuple):
    name: str
    contender: Contender
    precision: str  # of the weights that it must reach
    limits: Sequence[float]
    timed: bool


def replays(bundle: Bundle, device: Any) -> Iterator[Entry]:
    from .jax_step import JaxStep

    for program in bundle.programs:
        precision, name = program.precision, _replay_name(program.precision, program.input)
        step = JaxStep(bundle, program, device, exact=precision == FLOAT32)
        yield Entry(
            name, step, precision, check.EXACT if precision == FLOAT32 else check.ROUNDED, True
        )


def peers(bundle: Bundle, device: str, names: Sequence[str], compile_mode: str) -> Iterator[Entry]:
    from .torch_cifar import CifarStep
    from .torch_gpt import GptStep

    step_of = GptStep if bundle.labels is None else CifarStep
    # bfloat16's limits are too wide to show that PyTorch's step is the very same.
    exact = step_of(bundle, device, "float64", None, graph=False)
    yield Entry("PyTorch float64 eager", exact, FLOAT32, check.EXACT, False)
    for name in names:
        mode = compile_mode if "compiled" in name else None
        step = step_of(bundle, device, "bfloat16", mode, graph="graph" in name)
        yield Entry(f"PyTorch bfloat16 {name}", step, MIXED, check.ROUNDED, True)


def passes(entry: Entry, bundle: Bundle) -> bool:
    verdicts = list(check.check(entry.contender, bundle, entry.precision, entry.limits))
    passed = all(verdict.passed for verdict in verdicts)
    errors = "; ".join(f"step {v.step}: {v.error:.2g} ({v.limit}) {v.path}" for v in verdicts)
    print(f"{'ok' if passed else 'FAILED':7}{entry.name:38}{errors}", flush=True)
    return passed


def table(times: Mapping[str, Sequence[float]], target_applies: bool | None) -> Iterator[str]:
    """`target_applies` is None for a model that has no target."""
    medians = {name: statistics.median(found) for name, found in times.items()}
    ours = medians[_replay_name(MIXED, RESIDENT)]
    yield f"{'ms a step':34}{'median':>9}{'least':>9}{'most':>9}{'ratio':>8}"
    for name, found in times.items():
        spread = f"{min(found):9.3f}{max(found):9.3f}"
        yield f"{name:34}{medians[name]:9.3f}{spread}{medians[name] / ours:8.2f}"
    yield ""
    yield f"float32 / mixed: {medians[_replay_name(FLOAT32, RESIDENT)] / ours:.2f}"
    yield f"fed / resident: {medians[_replay_name(MIXED, FED)] / ours:.2f}"
    if others := [name for name in medians if name.startswith("PyTorch")]:
        best = min(others, key=medians.__getitem__)
        place = "ahead" if ours < medians[best] else "behind"
        yield f"best PyTorch / replay: {medians[best] / ours:.2f} ({best}); the replay is {place}"
    if target_applies is None:
        return
    verdict = "met" if ours <= TARGET_MS else "missed"
    if not target_applies:
        verdict = f"no verdict: it is for the preset's widths at batch {TARGET_BATCH} on an H100"
    yield f"replay / the target of {TARGET_MS} ms: {ours / TARGET_MS:.2f}; {verdict}"


def _replay_name(precision: str, mode: str) -> str:
    return f"replay {precision} {mode}"


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("bundle", type=Path, help="from `python -m benchmarks.replay.export`")
    parser.add_argument("--device", choices=("cuda", "cpu"), default="cuda")
    parser.add_argument("--rounds", type=int, default=15, help="0: check, and time nothing")
    parser.add_argument(
        "--peers", nargs="*", choices=PEERS, help="PyTorch's ways. Default: all that the device has"
    )
    parser.add_argument(
        "--compile_mode",
        choices=("default", "max-autotune-no-cudagraphs"),
        help="for torch.compile. Default: the first on a CPU, the second on a GPU",
    )
    return parser


def main(argv: Sequence[str] | None = None) -> int:
    parser = _parser()
    options = parser.parse_args(argv)
    on_gpu = options.device == "cuda"
    possible = [name for name in PEERS if on_gpu or "graph" not in name]
    chosen = possible if options.peers is None else list(dict.fromkeys(options.peers))
    if not set(chosen) <= set(possible):
        parser.error(f"CUDA graphs need a GPU. Use --peers {' '.join(possible)}.")
    if options.compile_mode and not any("compiled" in name for name in chosen):
        parser.error("--compile_mode would have no effect. Add `compiled` to --peers, or drop it.")
    if options.rounds < 0:
        parser.error("--rounds cannot be negative.")
    try:
        bundle = Bundle.load(options.bundle)
    except (OSError, EOFError, ValueError, KeyError, TypeError, zipfile.BadZipFile) as error:
        parser.error(
            f"{options.bundle} is not a bundle ({error}). "
            "`python -m benchmarks.replay.export` writes one."
        )

    os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")  # PyTorch shares the card
    try:
        if chosen:
            import torch
        import jax
    except ImportError as error:
        parser.error(f"{error}. Install JAX and PyTorch; `--peers` with no name needs only JAX.")
    no_gpu = "finds no GPU. Install its CUDA build, or use --device=cpu with a small bundle."
    if on_gpu and jax.default_backend() != "gpu":
        parser.error(f"JAX {no_gpu}")
    if on_gpu and chosen and not torch.cuda.is_available():
        parser.error(f"PyTorch {no_gpu}")
    device = jax.devices(options.device)[0]
    versions = f"JAX {jax.__version__}" + (f", PyTorch {torch.__version__}" if chosen else "")
    print(f"{bundle.description}.\nOn {device.device_kind}, with {versions}.\n")

    print("The largest error of a weight, over how far TensorFlow moved it (and its limit):")
    mode = options.compile_mode or ("max-autotune-no-cudagraphs" if on_gpu else "default")
    groups = [
        replays(bundle, device),
        peers(bundle, options.device, chosen, mode) if chosen else (),
    ]
    timed: dict[str, Contender] = {}
    for group in groups:  # a wrong replay ends the run before PyTorch's long compilation
        checked = [(entry, passes(entry, bundle)) for entry in group]
        if not all(passed for _, passed in checked):
            print("\nThese are not TensorFlow's steps, so nothing was timed.")
            return 1
        timed |= {entry.name: entry.contender for entry, _ in checked if entry.timed}

    if options.rounds:
        steps, batch = bundle.ids.shape
        on_target = batch == TARGET_BATCH and "H100" in device.device_kind
        applies = None if bundle.labels is None else on_target and bundle.recipe["is_preset"]
        times = timing.interleaved(timed, steps, options.rounds)
        print(f"\n{options.rounds} interleaved rounds of {steps} steps. A replay's figures are the")
        print("exported program's, under JAX's XLA, and not those of TensorFlow's GPU runtime.\n")
        print(*table(times, applies), sep="\n")
    return 0


if __name__ == "__main__":
    sys.exit(main())
