"""The ways to run a model that should all give the same weights."""

from collections.abc import Mapping
from typing import Any

from trainer.config import rules
from trainer.config.schema import Config

RESUMED, REPEATED, KERAS = "resume", "repeat", "keras"
# These change what is compiled together, and XLA rounds by what it fuses.
OTHER_PROGRAMS = "xla", "sharded", "pipeline", "remat", "spmd"


def micro_batches(config: Config) -> int:
    return rules.towers(config) * config.grad_accum


def ways(
    config: Config, generated: bool, mesh: Mapping[str, Any], accumulates: bool = True
) -> dict[str, dict[str, Any]]:
    """The flags of each way, over those of the config. `mesh` has those of `spmd`, if it is wanted.

    Unless it `accumulates`, the baseline has towers, which a synchronised batch norm needs.
    """
    count = micro_batches(config)
    spread = {} if count > config.grad_accum else {"towers": count, "grad_accum": 1}
    alone = {"towers": 1, "grad_accum": count} if accumulates else spread
    if count == 1:
        return {KERAS: alone}
    workers = min(n for n in range(2, count + 1) if count % n == 0)
    found: dict[str, dict[str, Any]] = {
        REPEATED: alone,
        RESUMED: alone,
        "towers": spread,
        "add_n": spread | {"strategy": "replicated", "reduce": "add_n"},
        "ring": spread | {"strategy": "replicated", "reduce": "ring"},
        "mirrored": spread | {"strategy": "mirrored"},
        "multi_worker": {
            "strategy": "multi_worker",
            "local_workers": workers,
            "towers": count // workers,
            "grad_accum": 1,
        },
        "sharded": spread | {"strategy": "sharded"},
        "spmd": {"towers": 1, "grad_accum": count if accumulates else 1, "xla": "auto", **mesh},
        "pipeline": alone | {"pipeline": 2},
        "remat": alone | {"remat": "*"},
        "xla": alone | {"xla": "on"},
        "stream": alone | {"input": "stream"},
        "feed": alone | {"input": "feed"},
        KERAS: alone,
    }
    if config.reduce == "ordered":  # which is the one reduction of every strategy
        del found["ring"], found["add_n"]["reduce"]
    if not mesh:
        del found["spmd"]
    if generated:  # which has one mode
        del found["feed"], found["stream"]
    return found
