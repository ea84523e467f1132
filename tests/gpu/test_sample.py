"""A seeded sample of model x strategy x input mode x precision x XLA x number of GPUs."""

from pathlib import Path

import numpy as np
import pytest

from tests.gpu import checks, watched
from trainer.config.layers import BUILT_IN_MODELS

pytestmark = pytest.mark.gpu

PROBES = Path(__file__).with_name("probes.py")
SMALL = {
    "mlp": {},
    "cifar_cnn": {},
    "cifar_fast": {"model_args": "widths=[8,8]", "learning_rate": 0.01},
    "gpt": {
        "dataset": Path(__file__).with_name("corpus.txt"),
        "context": 8,
        "model_args": "layers=1,heads=2,width=8",
    },
    "rbm": {"model_args": "hidden=16"},
    "text_classifier": {"dataset": f"{PROBES}:texts", "model_args": "buckets=64,dim=8"},
}
AXES = {
    "model": BUILT_IN_MODELS,
    "way": (
        *("towers", "replicated", "replicated ring", "replicated add_n"),
        *("mirrored", "mirrored hierarchical", "mirrored add_n"),
    ),
    "input": ("resident", "stream", "feed"),
    "precision": tuple(checks.ROUNDING),
    "xla": ("auto", "on", "off"),
    "towers": (1, 2, 3, 8),
}


def small(model):
    return {"model": model, "dataset": f"{PROBES}:images", "batch_size": 35} | SMALL[model]


def sample(count=14):
    """Each value of each axis comes about equally often."""
    random = np.random.default_rng(0)
    columns = [
        [values[index % len(values)] for index in random.permutation(count)]
        for values in AXES.values()
    ]
    return [dict(zip(AXES, row, strict=True)) for row in zip(*columns, strict=True)]


def test_the_sample_has_every_value_and_every_model_on_several_gpus():
    for name, values in AXES.items():
        assert {case[name] for case in sample()} == set(values)
    assert {case["model"] for case in sample() if case["towers"] > 1} == set(SMALL)


@pytest.mark.parametrize("case", sample(), ids=lambda case: "-".join(map(str, case.values())))
def test_gpus_train_as_the_cpu_does_and_the_audit_knows_their_copies(on_gpus, subtests, case):
    towers, precision = case["towers"], case["precision"]
    experiment = small(case["model"]) | {"precision": precision}
    experiment |= {"loss_scale": 64} if precision == "mixed_float16" else {}  # so none is skipped
    strategy, _, reduce = case["way"].partition(" ")
    flags = experiment | {name: case[name] for name in ("input", "xla", "towers")}
    flags |= {"strategy": strategy, "reduce": reduce or "auto"}

    run = on_gpus(watched.training, flags, cards=towers)
    compiled = "off" if run.audit["xla"] == "off" else "on"
    on_cpu = watched.training(experiment | {"grad_accum": towers, "xla": compiled})
    rounding = checks.ROUNDING_OF_CIFAR_CNN if case["model"] == "cifar_cnn" else checks.ROUNDING
    assert checks.gap(run.weights, on_cpu) < rounding[precision]
    for split, figures in on_cpu.figures.items():
        loss = pytest.approx(figures["loss"], rel=checks.ROUNDING[precision])
        assert run.figures[split]["loss"] == loss

    gpus = [f"GPU:{index}" for index in range(towers)]
    assert [device["name"] for device in run.audit["devices"] if device["ops"]] == gpus
    assert (run.audit["moved"], run.audit["host_waits_per_step"]) == ([], 0)
    assert {finding["kind"] for finding in run.audit["findings"]} <= {precision}

    prediction = checks.predicted(flags | {"steps": watched.STEPS})
    assert (prediction["xla"], prediction["host_waits_per_step"]) == (run.audit["xla"], 0)
    # TensorFlow's optimiser, which a prediction lacks, may move arithmetic on a few scalars.
    assert checks.copies_in(prediction, "control") == checks.copies_in(run.audit, "control")
    assert checks.collectives_in(prediction) == checks.collectives_in(run.audit)
    with subtests.test("as the simulator counts"):
        assert not checks.simulated(run.step).waits
        assert checks.copies_in(run.audit) == (run.step.copies, run.step.bytes)
        compiled_on = {device for device, op in run.evaluation.launches if op == "XLA"}
        assert compiled_on == (set() if case["xla"] == "off" else set(gpus))
