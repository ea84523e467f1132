"""`devices`: what this machine has to train on, and why it has no GPU if it has none."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from trainer.base import console, files
from trainer.base.errors import UsageError
from trainer.cli.command import Command, Invocation
from trainer.cluster import discovery
from trainer.config import values
from trainer.config.flag import flag
from trainer.config.schema import Config
from trainer.devices.startup import load_tensorflow


@dataclass(frozen=True)
class Options:
    json: bool = flag(False, values.boolean, "Print it all as JSON.")


def _run(invocation: Invocation) -> int:
    config = Config(**invocation.flags)
    if discovery.is_wanted(config):
        raise UsageError("`devices` looks at this machine alone. Drop the flags of the cluster.")
    load_tensorflow()
    from trainer.devices.inventory import inventory

    found = inventory(config)
    console.say(files.to_json(found, indent=2) if invocation.options.json else _describe(found))
    return 0


def _describe(found: Mapping[str, Any]) -> str:
    physical = [["physical", "what", "memory", "free", "compute capability"]]
    for device in found["physical"]:
        memory = [_megabytes(device[key], "unknown") for key in ("memory_mb", "free_mb")]
        physical.append(
            [device["name"], device["description"], *memory, device["compute_capability"] or "-"]
        )
    logical = [["logical", "part of", "limit", "towers"]]
    for device in found["logical"]:
        towers = ", ".join(map(str, device["towers"])) or "-"
        logical.append([device["name"], device["of"], _megabytes(device["limit_mb"], "-"), towers])

    parts = [_versions(found["versions"]), console.table(physical)]
    if any(device["memory_mb"] is None for device in found["physical"]):
        parts[-1] += "\nA card's memory comes from NVML: pip install nvidia-ml-py"
    parts.append(f"{console.table(logical)}\n({found['note']})")
    parts += [f"No GPU. {r['cause']}\nRemedy: {r['remedy']}" for r in found["no_gpu"]]
    parts += [f"Warning: {r['cause']}\nRemedy: {r['remedy']}" for r in found["warnings"]]
    return "\n\n".join(parts)


def _versions(versions: Mapping[str, Any]) -> str:
    built = "with" if versions["cuda_build"] else "without"
    rows = [["TensorFlow", f"{versions['tensorflow']}, built {built} CUDA"]]
    for key, title in (("cuda", "CUDA"), ("cudnn", "cuDNN")) if versions["cuda_build"] else ():
        needed, installed = versions[key]["needed"], versions[key]["from_pip"]
        rows.append(
            [title, (installed or "none from pip") + (f"; needs {needed}" if needed else "")]
        )
    newest = versions["driver_cuda"]
    return console.table([*rows, ["driver", f"for CUDA up to {newest}" if newest else "none"]])


def _megabytes(count: int | None, otherwise: str) -> str:
    return otherwise if count is None else f"{count:,} MB"


COMMAND = Command(
    summary="List the devices and the CUDA versions, and say why there is no GPU.",
    example="python -m trainer devices --towers=2 --json",
    run=_run,
    flags=(
        *("strategy", "towers", "devices"),
        *("gpu_memory_growth", "gpu_memory_mb", "gpu_memory_fraction"),
    ),
    options=Options,
)
