"""Half precision under a limit on oneDNN's instructions."""

import pytest
import tensorflow as tf

from tests.support import as_argv, start, toy
from trainer import Config
from trainer.assembly.runtime import open_runtime
from trainer.base.errors import RunError
from trainer.devices import half_precision

NO_KERNEL = "could not create a primitive descriptor for the convolution forward propagation"


@pytest.mark.parametrize(
    ("variable", "precision", "message", "is_blamed"),
    [
        ("ONEDNN_MAX_CPU_ISA", "mixed_bfloat16", NO_KERNEL, True),
        ("DNNL_MAX_CPU_ISA", "mixed_float16", NO_KERNEL, True),
        ("ONEDNN_MAX_CPU_ISA", "float32", NO_KERNEL, False),
        ("ONEDNN_MAX_CPU_ISA", "mixed_float16", "a collective was aborted", False),
        (None, "mixed_float16", NO_KERNEL, False),
    ],
)
def test_the_limit_is_blamed_only_for_a_missing_kernel(
    monkeypatch, variable, precision, message, is_blamed
):
    for name in ("ONEDNN_MAX_CPU_ISA", "DNNL_MAX_CPU_ISA"):
        monkeypatch.delenv(name, raising=False)
    if variable:
        monkeypatch.setenv(variable, "ALL")  # oneDNN may read it now, and would keep it
    kind, words = (
        (RunError, f"Unset {variable}") if is_blamed else (tf.errors.AbortedError, message)
    )
    with pytest.raises(kind, match=words), open_runtime(Config(precision=precision)):
        raise tf.errors.AbortedError(None, None, message)


@pytest.mark.slow
@pytest.mark.skipif(
    "avx512_fp16" not in (half_precision.cpu_features() or ()),
    reason="TensorFlow gives float16 to oneDNN only on a CPU that has it",
)
def test_a_run_names_the_variable_and_the_remedy(tmp_path):
    flags = toy("convolving", "image_data", precision="mixed_float16", run_dir=tmp_path / "run")
    with start(*as_argv(flags), env={"ONEDNN_MAX_CPU_ISA": "AVX2"}) as job:
        output, _ = job.communicate()
    last = output.splitlines()[-1]
    assert job.returncode == 1 and last.startswith("error: ")
    assert "under ONEDNN_MAX_CPU_ISA=AVX2" in last and "--precision=float32" in last
