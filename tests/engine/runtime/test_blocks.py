"""--pipeline, --strategy=sharded and --remat leave the weights as they were."""

import functools

import keras
import numpy as np
import pytest
import tensorflow as tf
from keras import layers

from tests.engine.keras_models import IDS, Y, assert_close, opened, ours, seeded, stack, stock
from tests.support import ROOT, homes_by_key, largest_difference, toy, trained_weights
from trainer import Config, UsageError
from trainer.assembly.experiment import open_experiment
from trainer.audit import result
from trainer.base import gradients
from trainer.engine.graph import cut
from trainer.engine.runtime import placement, schedule
from trainer.strategies import sharded

slow = pytest.mark.slow
EXAMPLE = ROOT / "examples" / "transformer.py"
TRANSFORMER = {
    "model": f"{EXAMPLE}:build",
    "model_args": "blocks=2,width=8,heads=2",
    "dataset": f"{EXAMPLE}:tokens",
    "dataset_args": "windows=32,length=5,vocabulary=11",
    "batch_size": 8,
    "steps": 3,
    "xla": "off",
}
EXACT = {"xla": "off", "steps": 3, "precision": "float64"}
ALL = {"strategy": "sharded", "towers": 2, "pipeline": 2, "grad_accum": 2}


@pytest.fixture(autouse=True)
def small_models_count_as_large(monkeypatch):
    monkeypatch.setattr(cut, "SMALLEST_BLOCK_BYTES", 64)
    monkeypatch.setattr(sharded, "SMALLEST_SPLIT_BYTES", 64)


@functools.cache
def plain_bits():
    return trained_weights(**toy(xla="off", steps=3, reduce="ordered", grad_accum=4))


@pytest.mark.parametrize(
    "flags",
    [
        ALL | {"remat": "hidden,norm,tanh,dropout"},
        pytest.param({"pipeline": 3, "grad_accum": 4}, marks=slow),
        pytest.param({"strategy": "sharded", "towers": 4}, marks=slow),
        pytest.param({"strategy": "sharded", "grad_accum": 4}, marks=slow),
        pytest.param(ALL | {"strategy": "towers", "variable_device": "balanced"}, marks=slow),
        pytest.param(ALL | {"strategy": "replicated"}, marks=slow),
        pytest.param(ALL | {"strategy": "mirrored"}, marks=slow),
    ],
    ids=str,
)
def test_in_a_fixed_order_the_bits_are_those_of_the_plain_run(flags):
    found = trained_weights(**toy(xla="off", steps=3, reduce="ordered", **flags))
    assert largest_difference(found, plain_bits()) == 0


@slow
def test_a_transformer_with_tied_embeddings_has_the_same_bits():
    flags = TRANSFORMER | {"reduce": "ordered", "grad_accum": 4}
    plain = trained_weights(**flags)
    for more in ({"pipeline": 4}, {"remat": "block*"}, ALL | {"remat": "block*"}):
        assert largest_difference(trained_weights(**flags | more), plain) == 0, more


@functools.cache
def exact_state():
    return trained_weights(**toy(**EXACT, grad_accum=4))


@pytest.mark.parametrize(
    "flags",
    [
        ALL | {"place": "hidden=CPU:7", "remat": "*", "eager": True},
        pytest.param({"pipeline": 2, "grad_accum": 4, "eager": True}, marks=slow),
        pytest.param(ALL | {"place": "norm=CPU:6", "remat": "*"}, marks=slow),
        pytest.param(ALL | {"strategy": "mirrored", "place": "table=CPU:7"}, marks=slow),
        pytest.param(ALL | {"pipeline": 1, "place": "logits=CPU:7", "xla": "on"}, marks=slow),
    ],
    ids=str,
)
def test_pins_stages_shards_recomputation_and_eager_combine(flags):
    with open_experiment(Config(**toy(**EXACT | flags))) as experiment:
        experiment.advance(3)
        assert largest_difference(experiment.weights(), exact_state()) < 1e-9
        assert np.isfinite(experiment.evaluate()["test"]["loss"])
        homes = homes_by_key(experiment)
    for layer, device in (rule.split("=") for rule in flags.get("place", "").split()):
        assert {str(own) for key, own in homes.items() if f"/{layer}/" in key} == {str([device])}


def test_under_eager_each_layer_runs_on_its_stage_or_its_pin():
    ran = {}

    class Noted(layers.Dense):
        def call(self, x):
            y = super().call(x)
            ran[self.name] = y.device[-5:]
            return y

    def build():
        return stack(*(Noted(3, name=f"d{n}") for n in range(4)))

    flags = {"pipeline": 2, "pipeline_cuts": "d2", "devices": "CPU:3,CPU:1", "place": "d3=CPU:5"}
    got = ours(build, eager=True, **flags)
    assert ran == {"d0": "CPU:3", "d1": "CPU:3", "d2": "CPU:1", "d3": "CPU:5"}
    assert_close(got, stock(build))


@pytest.mark.parametrize(
    "flags",
    [
        {"towers": 2, "strategy": "replicated", "grad_accum": 5},
        pytest.param({"towers": 2, "strategy": "sharded", "grad_accum": 6}, marks=slow),
        pytest.param({"grad_accum": 9, "place": "d1=CPU:5", "xla": "on"}, marks=slow),
    ],
    ids=str,
)
def test_a_pipeline_that_loops_over_waves_trains_as_in_keras(monkeypatch, flags):
    monkeypatch.setattr(schedule, "WAVE_PER_STAGE", 2)
    build = functools.partial(tangled, 0)
    assert_close(ours(build, pipeline=2, **flags), stock(build))


@slow
def test_a_pipeline_s_graph_does_not_grow_with_its_waves(monkeypatch):
    monkeypatch.setattr(schedule, "WAVE_PER_STAGE", 2)

    def ops(count):
        with opened(widening, pipeline=2, grad_accum=count, batch_size=count) as experiment:
            experiment.compile()
            return sum(len(each.node) for each in experiment.loop.placed[-1].partition_graphs)

    assert ops(12) == ops(4)


def tangled(seed):
    """Dense layers that each take any earlier outputs. One of them is called twice."""
    random = np.random.default_rng(seed)
    made = [keras.Input((4,))]
    dense = [layers.Dense(4, "tanh", kernel_regularizer="l2", name=f"d{n}") for n in range(6)]
    for layer in [*dense, dense[random.integers(6)]]:
        made.append(layer(made[-1] + made[random.integers(len(made))]))
    return seeded(keras.Model(made[0], layers.Dense(3, name="logits")(made[-1] * made[1])))


@pytest.mark.parametrize("seed", [0, *(pytest.param(seed, marks=slow) for seed in range(1, 7))])
def test_a_random_graph_of_layers_trains_as_in_keras(seed):
    random = np.random.default_rng(seed)
    flags = {
        "strategy": ["towers", "sharded", "replicated"][seed % 3],
        "pipeline": int(random.integers(2, 5)) if seed != 4 else 1,
        "towers": int(random.integers(1, 3)),
        "grad_accum": int(random.integers(2, 5)),
        "remat": ["d1,d2,d3", "*", None][random.integers(3)],
    }
    build = functools.partial(tangled, seed)
    assert_close(ours(build, **flags), stock(build))


@slow
@pytest.mark.parametrize(
    ("model", "data", "flags", "tolerance"),
    [
        ("mixed", "mixed_data", {"xla": "on", "clip_norm": 0.1, "ema": 0.5}, 1e-5),
        ("mixed", "mixed_data", {"precision": "mixed_float16", "optimizer": "sgd"}, 1e-3),
        ("mixed", "mixed_data", {"precision": "mixed_bfloat16", "remat": "*"}, 1e-2),
        ("mixed", "mixed_data", {"optimizer": "muon", "input": "feed"}, 1e-4),
        ("compiled_tagger", "token_data", {}, 1e-5),  # a masked mean, whose divisor comes first
        ("phased", "plain_data", {"towers": 4, "grad_accum": 1}, 1e-5),
    ],
    ids=str,
)
def test_they_combine_with_the_rest(model, data, flags, tolerance):
    def run(**more):
        with open_experiment(Config(**toy(model, data, **{"xla": "off", "steps": 4} | more))) as e:
            e.advance(4)
            return e.state.values(), e.evaluate()["test"], e.norms.take()

    unspread = {"strategy": "towers", "pipeline": 1, "remat": None}
    for found, wanted in zip(run(**ALL | flags), run(**ALL | flags | unspread), strict=True):
        assert largest_difference(found, wanted) < tolerance


@slow
def test_a_gather_over_micro_batches_in_a_pipeline_is_that_of_the_whole_batch():
    from trainer import Task

    class Contrast(Task):
        def loss(self, batch, outputs):
            return tf.reduce_logsumexp(outputs @ tf.transpose(batch.gather(outputs)), 1)

    def build():
        return Contrast(stack(layers.Dense(4, "tanh"), layers.Dense(3)))

    assert_close(ours(build, **ALL), ours(build))


@pytest.mark.parametrize(
    "flags",
    [
        {"optimizer": "lazy_adam", "towers": 3},
        pytest.param({"optimizer": "adam", "towers": 2, "grad_accum": 3}, marks=slow),
        pytest.param({"optimizer": "sgd", "towers": 3, "xla": "auto"}, marks=slow),
        pytest.param({"optimizer": keras.optimizers.RMSprop, "towers": 3}, marks=slow),
    ],
    ids=str,
)
def test_a_large_table_is_split_by_rows_and_only_rows_travel(monkeypatch, flags):
    monkeypatch.setattr(placement, "LARGE_TABLE_BYTES", 0)

    def build():
        table = layers.Embedding(90, 4, name="table")
        return stack(table, layers.Flatten(), layers.Dense(3), shape=(5,), dtype="int64")

    data = IDS * 11, Y
    with opened(build, data, **flags) as plain:
        plain.advance(3)
        wanted = plain.state.values()
    with opened(build, data, strategy="sharded", **flags) as experiment:
        experiment.advance(3)
        assert largest_difference(experiment.state.values(), wanted) < 1e-5
        shards = experiment.pipelining.reader.shards["s/table/embeddings"]
        assert len({shard.device for shard in shards}) == flags["towers"]
        (blocks, *_) = experiment.loop._step.phases[0].step.micro_batches.functions.values()
        assert not any("s/table/embeddings" in part.weights.values() for part in blocks.parts)
        with pytest.raises(UsageError, match="between two steps"):
            experiment.task.model.get_weights()


@slow
def test_a_table_whose_optimizer_takes_its_norm_stays_whole():
    def build():
        return stack(layers.Dense(64, name="wide"), layers.Dense(3))

    with opened(build, strategy="sharded", towers=4, optimizer=keras.optimizers.Lamb) as made:
        assert list(made.state.weights) == list(made.network.variables)


def test_no_owner_has_much_more_than_its_share_and_a_checkpoint_is_whole():
    flags = TRANSFORMER | {"model_args": "blocks=1,width=8,heads=2", "ema": 0.9}
    with open_experiment(Config(**flags)) as plain:
        shapes, values = plain.state.shapes(), plain.state.values()
    with open_experiment(Config(**flags, strategy="sharded", towers=4)) as experiment:
        held = dict.fromkeys(experiment.strategy.devices, 0)
        for key, (device,) in homes_by_key(experiment).items():
            held[device] += experiment.state.variables()[key][0].shape.num_elements()
        assert max(held.values()) <= 0.28 * sum(held.values())
        assert experiment.state.shapes() == shapes
        random = np.random.default_rng(0)
        other = {k: random.normal(size=v.shape).astype(v.dtype) for k, v in values.items()}
        other |= {key: value for key, value in values.items() if value.dtype == np.int64}
        experiment.restore(other)
        assert largest_difference(experiment.state.values(), other) == 0


def widening():
    made = (layers.Dense(width, name=f"d{n}") for n, width in enumerate([64, 64, 64, 64, 512, 3]))
    return stack(*made)


@pytest.mark.parametrize(
    ("flags", "second"),
    [({}, ("d4", "d5")), ({"pipeline_cuts": "d1"}, ("d1", "d2", "d3", "d4", "d5"))],
)
def test_stages_balance_the_cost_or_begin_where_the_user_says(flags, second):
    with opened(widening, pipeline=2, grad_accum=2, devices="CPU:3,CPU:1", **flags) as experiment:
        assert experiment.pipelining.cut.stages[1].layers == second
        for key, devices in homes_by_key(experiment).items():
            if key.startswith("weights/"):
                assert devices == ["CPU:1" if key.split("/")[-2] in second else "CPU:3"]


@slow
def test_a_model_that_is_one_backbone_is_cut_inside_it():
    def build():
        return keras.Sequential([keras.Input((4,)), widening()])

    with opened(build, pipeline=2) as experiment:
        assert experiment.pipelining.cut.stages[1].layers == ("s/d4", "s/d5")


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ({"pipeline": 7}, "the model runs 6"),
        ({"pipeline": 3, "pipeline_cuts": "d3,d1"}, "'d1' does not come after d3"),
        ({"pipeline": 2, "pipeline_cuts": "d0"}, "'d0' does not come after d0"),
        ({"pipeline": 2, "pipeline_cuts": "d9"}, "matches no layer"),
        ({"pipeline": 3, "pipeline_cuts": "d3"}, "takes 2 of --pipeline_cuts"),
        ({"pipeline_cuts": "d3"}, "would have no effect"),
        ({"pipeline": 2, "devices": "CPU:0,CPU:1,CPU:2"}, "2 devices for each tower"),
        ({"strategy": "sharded", "reduce": "ring"}, "this run has one"),
        ({"strategy": "sharded", "worker_timeout": 5}, "there is none"),
        ({"remat": "d9"}, "matches no layer"),
        ({"remat": "s"}, "the whole model"),
    ],
    ids=str,
)
def test_what_cannot_be_done_is_refused(flags, message):
    with pytest.raises(UsageError, match=message), opened(widening, **flags):
        pass


@slow
def test_simple_layers_in_a_row_are_recomputed_in_groups():
    def build():
        return stack(*(layers.Dense(256, "tanh", name=f"d{n}") for n in range(36)), layers.Dense(3))

    def activations(**flags):
        data = np.zeros((4096, 4), "float32"), np.arange(4096) % 3
        with opened(build, data, batch_size=4096, **flags) as experiment:
            (device,) = result.audit(experiment)["memory"]["devices"]
        return device["bytes_by_role"]["activations"]

    assert activations(remat="d*") < 0.5 * activations()


@slow
def test_pack_bytes_decides_the_buckets_of_a_pipeline():
    def count(**flags):
        with opened(widening, pipeline=2, towers=2, strategy="replicated", **flags) as experiment:
            return sum(bucket.kind == "gradients" for bucket in experiment.buckets)

    assert count(pack_bytes=1) == 12 > count()


@slow
def test_each_length_bucket_runs_in_blocks():
    def build():
        made = [layers.Embedding(9, 4, mask_zero=True), layers.GRU(3), layers.Dense(3)]
        return stack(*made, shape=(None,), dtype="int64")

    data = [[1 + n % 8] * (1 + n % 5) for n in range(40)], np.arange(40) % 3
    flags = {"length_buckets": "2,5", "batch_size": 4, "grad_accum": 2, "steps": 6}
    assert_close(
        ours(build, data, **flags, strategy="sharded", pipeline=2), ours(build, data, **flags)
    )


@slow
def test_the_tolerance_catches_a_sum_that_is_off_by_a_thousandth(monkeypatch):
    add = gradients.add
    monkeypatch.setattr(gradients, "add", lambda terms: add(terms) * 1.001)
    with pytest.raises(AssertionError):
        test_they_combine_with_the_rest("plain", "plain_data", {}, 1e-5)
