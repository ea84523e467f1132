"""Compiles a 7B Llama's step for H100s, with none at hand, beside the same step in plain JAX.

    python -m benchmarks.mesh_llama --mesh fsdp=8

It needs `jax-cuda12-plugin`. A step has one row of 4,096 tokens for each card.
"""

import argparse
import json
import math
import tempfile
from pathlib import Path
from typing import Any

import numpy as np

from trainer import Config
from trainer.config import mesh as meshes
from trainer.devices.startup import load_tensorflow

load_tensorflow()

from trainer.input.loading import open_data  # noqa: E402

from benchmarks.peers import llama_jax  # noqa: E402
from trainer.audit import on_mesh, stand_ins  # noqa: E402
from trainer.devices import card_specs  # noqa: E402
from trainer.spmd import devices  # noqa: E402

CONTEXT = 4096
LLAMA_7B = {
    "model_type": "llama",
    "hidden_size": 4096,
    "intermediate_size": 11008,
    "num_hidden_layers": 32,
    "num_attention_heads": 32,
    "vocab_size": 32000,
    "max_position_embeddings": CONTEXT,
}


def ours(config: dict[str, Any], mesh: str, rows: int, card: str) -> Any:
    tokens = np.zeros((rows, CONTEXT), np.int64)
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "config.json").write_text(json.dumps(config))
        flags = {"strategy": "spmd", "mesh": mesh, "remat": "block*", "precision": "mixed_bfloat16"}
        flags |= {"validation_split": "0", "input": "feed"}
        own, data = open_data(
            Config(model=folder, dataset=(tokens, tokens), batch_size=rows, **flags)
        )
        with stand_ins.open_for_gpus(own, data, None, card_specs.named(card)) as (made, _):
            made.compile()
            return made.loop.executable  # type: ignore[union-attr]


def show(name: str, program: Any) -> tuple[int, ...]:
    peak, found = on_mesh.peak_of(program), on_mesh.collectives_of(program)
    runs, moved = (sum(each[key] for each in found) for key in ("runs", "bytes"))
    print(f"{name}: a peak of {peak / 1e9:.1f} GB; {runs} collectives of {moved / 1e9:.1f} GB")
    for each in found:
        print(f"  {each['op']:20}{each['runs']:6}{each['bytes'] / 1e9:9.2f} GB", flush=True)
    return peak, runs, moved


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--mesh", default="fsdp=8")
    parser.add_argument("--card", default="H100")
    parser.add_argument("--layers", type=int, default=32)
    options = parser.parse_args()
    config, sizes = LLAMA_7B | {"num_hidden_layers": options.layers}, meshes.shape(options.mesh)
    rows = math.prod(sizes.values())
    own = show("trainer", ours(config, options.mesh, rows, options.card))
    cards = devices.imagined(sizes, card_specs.named(options.card)).devices
    theirs = show("plain JAX", llama_jax.compiled(config, cards, sizes, rows, CONTEXT))
    peak, runs, moved = np.divide(own, theirs)
    print(f"Ours over theirs: peak {peak:.2f}, collectives {runs:.2f}, their bytes {moved:.2f}")


if __name__ == "__main__":
    main()
