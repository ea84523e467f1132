"""A traced function that is cut by device computes what it did whole."""

import numpy as np
import pytest
import tensorflow as tf

from tests.support import ROOT, largest_difference, toy, trained_weights
from trainer import Config
from trainer.assembly.experiment import open_experiment
from trainer.audit import result
from trainer.base import scopes
from trainer.engine.graph import partition, subgraphs, xla
from trainer.engine.runtime import placement
from trainer.engine.runtime.part_runner import run_once
from trainer.engine.runtime.weights import WeightReader

FAULTS = ROOT / "tests" / "audit" / "faults.py"
OPERATIONS = [
    (lambda a, b: tf.tanh(a) * b, lambda a, b: np.tanh(a) * b),
    (lambda a, b: tf.reshape(a - b, tf.shape_n([b, a])[1]), np.subtract),
    (lambda a, b: tf.reduce_mean(a, tf.rank(b) - 1) + b, lambda a, b: a.mean(1) + b),
    (lambda a, b: tf.cond(a[0, 0] > 0, lambda: a, lambda: b), lambda a, b: a if a[0, 0] > 0 else b),
]


@pytest.mark.parametrize("seed", range(6))
def test_a_random_graph_on_three_devices_gives_numpy_s_values(seed, monkeypatch):
    monkeypatch.setattr(subgraphs, "FEWEST_COMPILED_OPS", 1)
    random = np.random.default_rng(seed)
    x, table = random.normal(size=(2, 3, 3))
    variable = tf.Variable(table)
    recipe = [
        (random.integers(4), *random.integers(n + 2, size=2), random.integers(4)) for n in range(12)
    ]

    def whole(weights, given, unused):
        values = [given, tf.gather(variable, [2, 1, 0])]
        for kind, left, right, device in recipe:
            with tf.device(f"CPU:{device}" if device else ""):
                values.append(OPERATIONS[kind][0](values[left], values[right]))
        return {"last": values[-3:], "given": given, "constant": tf.constant(7)}

    expected = [x, table[::-1]]
    for kind, left, right, _ in recipe:
        expected.append(OPERATIONS[kind][1](expected[left], expected[right]))
    spec = tf.TensorSpec(x.shape, tf.float64)
    traced = tf.function(whole, autograph=False).get_concrete_function({}, spec, spec)
    parts = partition.divided(traced, xla.Compiler(strict=True) if seed % 2 else None)
    found = run_once(parts, WeightReader.of_copies({}, str), None, 0, tf.constant(x), None)
    np.testing.assert_allclose(found["last"], expected[-3:], atol=1e-12)
    assert np.array_equal(found["given"], x) and found["constant"] == 7


@pytest.fixture
def every_table_is_large(monkeypatch):
    monkeypatch.setattr(placement, "LARGE_TABLE_BYTES", 0)


@pytest.mark.parametrize("optimizer", ["momentum", "sgd"])
@pytest.mark.slow
def test_a_transformer_is_compiled_around_its_table(every_table_is_large, optimizer):
    flags = toy("attending", batch_size=12, optimizer=optimizer, clip_norm=1)
    with open_experiment(Config(**flags, towers=2, grad_accum=2)) as experiment:
        experiment.advance(10)
        weights, parts = experiment.network.values(), experiment.loop.placed[-1].partition_graphs
    outside_xla = {node.op for part in parts for node in part.node}
    assert "ResourceGather" in outside_xla
    assert not {op for op in outside_xla if "MatMul" in op or "Einsum" in op or "Random" in op}
    # --xla=on passes the table by value, and so shares none of this code.
    assert largest_difference(weights, trained_weights(**flags, grad_accum=4, xla="on")) < 1e-5


def test_under_accumulation_a_pinned_layer_s_gradient_stays_beside_it():
    flags = toy("attending", batch_size=12, grad_accum=3, place="block2/attention=CPU:1", xla="on")
    with open_experiment(Config(**flags)) as experiment:
        audit = result.audit(experiment)
    assert audit["xla"] == "micro_batch" and audit["moved"] == []
    kinds = {transfer["kind"] for transfer in audit["transfers"]}
    assert kinds == {"activation", "activation_gradient", "control"}


def test_the_gradients_of_a_pinned_output_are_summed_before_they_cross():
    flags = toy("attending", batch_size=12, place="table=CPU:1", xla="off")
    with open_experiment(Config(**flags)) as experiment:
        transfers = result.audit(experiment)["transfers"]
    assert [t["bytes"] for t in transfers if t["kind"] == "activation_gradient"] == [12 * 3 * 4 * 4]
    assert all(transfer["expected"] for transfer in transfers)


def test_beside_a_pin_each_tower_runs_its_own_recurrent_loop():
    flags = toy(data="image_data", towers=3, place="conv2d=CPU:5", xla="off")
    with open_experiment(
        Config(**flags | {"model": f"{FAULTS}:convolution_and_loop"})
    ) as experiment:
        experiment.compile()
    ran = {
        (scopes.origin(node.name).tower, node.device[-5:])
        for part in experiment.loop.placed[-1].partition_graphs
        for node in part.node
        if "MatMul" in node.op and "simple_rnn" in node.name
    }
    assert ran == {(tower, f"CPU:{tower}") for tower in range(3)}


def test_layers_of_one_name_are_told_apart_by_their_paths():
    with open_experiment(Config(**toy("attending", towers=2, xla="off"))) as experiment:
        layers = {transfer["layer"] for transfer in result.audit(experiment)["transfers"]}
        parts = experiment.loop.placed[-1].partition_graphs
    queries = {"block1/attention/query", "block2/attention/query"}
    origins = {scopes.origin(node.name)[1:3] for part in parts for node in part.node}
    assert queries <= layers
    assert {
        (phase, query) for phase in ("forward", "backward", "update") for query in queries
    } <= origins


@pytest.mark.parametrize(
    "flags",
    [
        toy("attending"),
        toy("convolving", "image_data", place="dense=CPU:4"),
        toy(data="image_data") | {"model": f"{FAULTS}:convolution_and_loop"},
    ],
    ids=["attention", "pinned", "loop"],
)
def test_a_model_that_is_optimised_once_for_all_towers_trains_alike(monkeypatch, flags):
    flags = flags | {"batch_size": 12, "xla": "off"}
    monkeypatch.setattr(xla, "LARGE_GRAPH_OPS", 0)
    with open_experiment(Config(**flags, towers=3)) as experiment:
        experiment.advance(10)
        weights, audit = experiment.network.values(), result.audit(experiment)
    assert experiment.xla.optimized_once and all(t["expected"] for t in audit["transfers"])
    assert largest_difference(weights, trained_weights(**flags, grad_accum=3)) < 1e-5
