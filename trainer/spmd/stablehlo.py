"""Reads the StableHLO that TensorFlow writes for a function, and respells it for JAX's XLA."""

import hashlib
import re
from collections.abc import Callable
from typing import NamedTuple

ROWS = "trainer_rows"  # the custom call that marks a tensor whose first axis is the batch's
Shape = tuple[int, ...]

_MAIN = re.compile(r"func\.func (?:public )?@main\((.*?)\)(?: -> (.*))? \{$", re.MULTILINE)
_TENSOR = re.compile(r"tensor<((?:[\d?]+x)*)([\w<>]+?)[>,](?!>)")
_ALIAS = re.compile(r"parameter_number = (\d+) : i64}, output_index = array<i64:? ?(\d*)>")
_MARK = re.compile(
    rf"stablehlo\.custom_call @{ROWS}\((%[\w#]+)\) .* -> (tensor<.*?>)(?= loc|$)", re.M
)
_OPS_AND_TYPES = re.compile(r"stablehlo\.\w+|tensor<\w+>")
_KINDS = {"f": "float", "bf": "bfloat", "i": "int", "ui": "uint"}
_OTHER_TYPES = {"i1": "bool", "complex<f32>": "complex64", "complex<f64>": "complex128"}


class Spec(NamedTuple):
    shape: Shape
    dtype: str  # NumPy's name for it


class Module(NamedTuple):
    """A variable is an argument and, if the function assigns to it, one of the last results too."""

    text: str

    @property
    def arguments(self) -> list[Spec]:
        return _specs(self._signature[1])

    @property
    def results(self) -> list[Spec]:
        return _specs(self._signature[2] or "")

    @property
    def replaced(self) -> dict[int, int]:
        """By the number of a result, that of the argument whose next value it is."""
        head = self.text.partition("func.func")[0]
        return {int(result or 0): int(argument) for argument, result in _ALIAS.findall(head)}

    @property
    def outline(self) -> bytes:
        """A hash of its ops and their types, in order. Names may differ between processes."""
        return hashlib.sha256("".join(_OPS_AND_TYPES.findall(self.text)).encode()).digest()

    @property
    def has_open_sizes(self) -> bool:
        return "#stablehlo.bounds<" in self.text

    @property
    def custom_calls(self) -> list[str]:
        """Calls out of XLA. TensorFlow's runtime has their targets, and JAX's may not."""
        found = re.findall(r'hlo\.custom_call\s*@"?([^"(]+)|call_target_name = "([^"]+)', self.text)
        return sorted({short or generic for short, generic in found} - {ROWS})

    def for_jax(self, exact: bool, sharding_of_rows: Callable[[Shape], str]) -> str:
        """The same computation. With `exact`, a GPU may not round float32 products to TF32."""

        def constraint(mark: re.Match[str]) -> str:
            sharding = sharding_of_rows(_specs(mark[2])[0].shape)
            return f"sdy.sharding_constraint {mark[1]} {sharding} : {mark[2]}"

        text = re.sub(r"(?m)^module .*$", "module @step {", self.text, count=1)
        # JAX rejects a copy. XLA removes it and this conversion alike; a barrier would stop fusion.
        text = _MARK.sub(constraint, text.replace("= mhlo.copy ", "= stablehlo.convert "))
        if exact:
            text = text.replace("precision DEFAULT>", "precision HIGHEST>")
            text = text.replace("precision = [DEFAULT, DEFAULT]", "precision = [HIGHEST, HIGHEST]")
        return text

    @property
    def _signature(self) -> re.Match[str]:
        found = _MAIN.search(self.text)
        assert found, "every module has a main function"
        return found


def _specs(types: str) -> list[Spec]:
    return [
        Spec(
            tuple(-1 if size == "?" else int(size) for size in shape.split("x")[:-1]),
            _OTHER_TYPES.get(kind) or re.sub(r"\D+", lambda letters: _KINDS[letters[0]], kind),
        )
        for shape, kind in _TENSOR.findall(types)
    ]
