"""The ways to run a model that should all give the same weights."""

from typing import Any

from trainer.config.schema import Config

RESUMED, REPEATED, KERAS = "resume", "repeat", "keras"


def ways(config: Config, generated: bool) -> dict[str, dict[str, Any]]:
    """The flags of each way, over those of the config."""
    replicas = config.towers or len(config.devices) or 1
    micro_batches = replicas * config.grad_accum
    alone = {"towers": 1, "grad_accum": micro_batches}
    if micro_batches == 1:
        return {KERAS: alone}
    spread = {} if replicas > 1 else {"towers": micro_batches, "grad_accum": 1}
    workers = min(n for n in range(2, micro_batches + 1) if micro_batches % n == 0)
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
            "towers": micro_batches // workers,
            "grad_accum": 1,
        },
        "xla": alone | {"xla": "on"},
        "stream": alone | {"input": "stream"},
        "feed": alone | {"input": "feed"},
        KERAS: alone,
    }
    if config.reduce == "ordered":  # which is the one reduction of every strategy
        del found["ring"], found["add_n"]["reduce"]
    if generated:  # the baseline is fed
        del found["feed"]
    return found
