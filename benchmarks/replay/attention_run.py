"""Runs the exported attention on a GPU: its errors against float64, and its time beside PyTorch's.

    python -m benchmarks.replay.attention_run runs/attention.json

It needs JAX and PyTorch. It exits with 1 if an error is more than twice that of PyTorch's own
attention in the same precision or above that type's epsilon, or if a program does not run.
"""

import argparse
import json
import os
import statistics
import sys
import time
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")  # PyTorch shares the card

import jax
import torch
from torch.nn import functional

from trainer.spmd.mesh import Mesh
from trainer.spmd.stablehlo import Module

from .attention_cases import Case

_CALLS, _ROUNDS = 5, 9
Tensors = Sequence[torch.Tensor]


def drawn(case: Case) -> list[torch.Tensor]:
    random, dtype = torch.Generator("cuda").manual_seed(0), getattr(torch, case.dtype)
    given = [torch.randn(s, generator=random, device="cuda").to(dtype) for s in case.shapes]
    if case.mask:
        given.append(torch.rand(*case.mask, generator=random, device="cuda") < 0.7)
    return given


def allowed(case: Case, masks: Tensors) -> torch.Tensor:
    every = torch.ones(case.queries, case.keys, dtype=torch.bool, device="cuda")
    return (every.tril() if case.causal else every) & (masks[0] if masks else True)


def by_formula(case: Case, masks: Tensors, *operands: torch.Tensor) -> torch.Tensor:
    query, key, value = (x.repeat_interleave(case.heads // x.shape[1], 1) for x in operands)
    seen = allowed(case, masks)
    scores = (query @ key.mT * case.scale).masked_fill(~seen, -1e300)
    return (scores.softmax(-1) * seen) @ value


def by_pytorch(case: Case, masks: Tensors, *operands: torch.Tensor) -> torch.Tensor:
    pattern = {"attn_mask": allowed(case, masks)} if masks else {"is_causal": case.causal}
    grouped = case.heads != case.key_heads
    return functional.scaled_dot_product_attention(*operands, **pattern, enable_gqa=grouped)


def both_passes(form: Callable[..., torch.Tensor], case: Case, given: Tensors) -> Tensors:
    operands = [x.detach().requires_grad_() for x in given[1:4]]
    result = form(case, given[4:], *(x.transpose(1, 2) for x in operands)).transpose(1, 2)
    return [result.detach(), *torch.autograd.grad(result, operands, given[0])]


def exported(text: str, given: Tensors) -> Callable[[], list[jax.Array]]:
    mesh = Mesh(jax.devices()[:1], {})
    executable = mesh.compiled(Module(text), [()] * len(given))
    torch.cuda.synchronize()
    arrays = [jax.dlpack.from_dlpack(x) for x in given]
    return lambda: mesh.run(executable, arrays)


def error(found: Tensors, right: Tensors) -> float:
    """The largest of the four, as a share of the norm. A gradient of zero counts as of norm 1."""
    pairs = zip(found, right, strict=True)
    return float(torch.stack([(x - y).norm() / y.norm().clamp(min=1) for x, y in pairs]).max())


def passes(case: Case, form: str, text: str) -> bool:
    given = drawn(case)
    wide = [x.double() if x.is_floating_point() else x for x in given]
    right = both_passes(by_formula, case, wide)
    theirs = error(both_passes(by_pytorch, case, given), right)
    try:
        found = jax.block_until_ready(exported(text, given)())
    except jax.errors.JaxRuntimeError as problem:
        print(f"{'FAILED':7}{case.name:26}{form:10}{str(problem)[:300]}", flush=True)
        return False
    ours = error([torch.from_dlpack(x) for x in found], right)
    epsilon = torch.finfo(given[0].dtype).eps  # PyTorch's error is large where a row sees no key
    passed = ours <= min(2 * max(theirs, epsilon / 4), epsilon)
    print(f"{'ok' if passed else 'FAILED':7}{case.name:26}{form:10}{ours:9.1e}{theirs:9.1e}")
    return passed


def milliseconds(call: Callable[[], Any]) -> float:
    rounds = []
    for _ in range(_ROUNDS + 1):
        started = time.perf_counter()
        jax.block_until_ready([call() for _ in range(_CALLS)])
        torch.cuda.synchronize()
        rounds.append((time.perf_counter() - started) * 1e3 / _CALLS)
    return statistics.median(rounds[1:])


def times(case: Case, programs: dict[str, str]) -> dict[str, float]:
    given = drawn(case)
    found = {form: milliseconds(exported(text, given)) for form, text in programs.items()}
    for name in ("FLASH_ATTENTION", "CUDNN_ATTENTION"):
        with torch.nn.attention.sdpa_kernel(getattr(torch.nn.attention.SDPBackend, name)):
            found[f"PyTorch {name.lower()}"] = milliseconds(
                lambda: both_passes(by_pytorch, case, given)
            )
    return found


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("path", type=Path, help="from attention_export.py")
    entries = json.loads(parser.parse_args().path.read_text())
    timed = [(Case(**each["case"]), each["programs"]) for each in entries if each["timed"]]
    checked = [(Case(**each["case"]), each["programs"]) for each in entries if not each["timed"]]
    versions = f"JAX {jax.__version__}, PyTorch {torch.__version__}"
    print(f"On {jax.devices()[0].device_kind}, with {versions}.\n\nOur error, and PyTorch's:")
    verdicts = [
        passes(case, form, text)
        for case, programs in (*checked, timed[0])
        for form, text in programs.items()
    ]
    print("\nBoth passes, ms:")
    for case, programs in timed:
        figures = (f"{name} {ms:.2f}" for name, ms in times(case, programs).items())
        print(f"{case.name:16}{'; '.join(figures)}", flush=True)
    return 0 if all(verdicts) else 1


if __name__ == "__main__":
    sys.exit(main())
