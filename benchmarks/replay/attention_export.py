"""Writes both passes of `trainer.attention` as XLA programs, for attention_run.py on a GPU.

python -m benchmarks.replay.attention_export runs/attention.json
"""

import argparse
import dataclasses
import json
from collections.abc import Callable, Iterator
from pathlib import Path

from trainer.devices.startup import load_tensorflow

from .attention_cases import CHECKED, TIMED, Case

load_tensorflow()

import tensorflow as tf  # noqa: E402

from trainer.kernels import cudnn_attention, plain_attention  # noqa: E402

FORMS: dict[str, Callable[..., tf.Tensor]] = {
    "fused": lambda *arguments: cudnn_attention.attend(*arguments)[1],
    "blockwise": plain_attention.in_blocks,
    "plain": plain_attention.at_once,
}
_LONGEST_PLAIN = 4096  # beyond it, the scores fill a card


def program(case: Case, form: str) -> str:
    """From the upstream gradient, query, key, value and any mask, to the result and gradients."""

    def both_passes(upstream: tf.Tensor, *given: tf.Tensor) -> list[tf.Tensor]:
        operands, pattern = given[:3], plain_attention.Pattern(given[3:], case.causal)
        result = FORMS[form](*operands, case.scale, pattern)
        return [result, *tf.gradients(result, operands, upstream)]

    specs = [tf.TensorSpec(shape, case.dtype) for shape in case.shapes]
    specs += [tf.TensorSpec(case.mask, tf.bool)] if case.mask else []
    function = tf.function(both_passes, jit_compile=True, autograph=False)
    return function.experimental_get_compiler_ir(*specs)(stage="stablehlo")


def programs() -> Iterator[dict[str, object]]:
    for case in (*CHECKED, *TIMED):
        forms = [name for name in FORMS if name != "plain" or case.queries <= _LONGEST_PLAIN]
        texts = {form: program(case, form) for form in (forms if case in TIMED else ["fused"])}
        yield {"case": dataclasses.asdict(case), "timed": case in TIMED, "programs": texts}


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("path", type=Path, help="the file to write")
    parser.parse_args().path.write_text(json.dumps(list(programs())))
