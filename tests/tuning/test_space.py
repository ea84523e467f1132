"""Every setting is the same experiment, and is what its flagfile says."""

import dataclasses

import pytest

from trainer import Config
from trainer.config import rules
from trainer.config.flag import Trait, having
from trainer.config.schema import FLAGS
from trainer.devices import layout
from trainer.tuning import output
from trainer.tuning.space import RunFacts, Setting, Space

CPU = RunFacts(4, 0, "resident", is_generated=False, is_compiled=True, reads_in_place=False)
GPUS = dataclasses.replace(CPU, gpus=4)
CHOICES = ("towers", "strategy", "variables", "reduce", "buckets", "pipeline")


def space_of(facts=CPU, only=(), **flags):
    return Space(Config(model="mlp", **flags), facts, only)


def values_of(space, name):
    return {getattr(setting, name) for setting in space.everything()}


@pytest.mark.parametrize(
    ("facts", "flags"),
    [
        (CPU, {"towers": 2, "grad_accum": 2, "strategy": "replicated", "pack_bytes": 99}),
        (CPU, {"pipeline": 2, "grad_accum": 4, "pipeline_cuts": "logits"}),
        (CPU, {"towers": 3, "reduce": "ordered", "variable_device": "balanced"}),
        (GPUS, {"grad_accum": 4, "config": "cifar94", "model_args": "hidden=(3,4)"}),
        (GPUS, {"devices": "GPU:2,GPU:3,GPU:2", "towers": 3}),
        (GPUS, {"towers": 6}),
    ],
)
def test_each_setting_s_flagfile_is_the_same_experiment(tmp_path, facts, flags):
    config, path = Config(model="mlp", **flags), tmp_path / "tuned.cfg"
    settings = Space(config, facts, CHOICES).everything()
    assert len(settings) > 3
    for setting in settings:
        path.write_text(output.flags(config, setting))
        read = Config(config=path)
        assert Setting.of(read) == setting
        assert setting.towers * setting.grad_accum == rules.towers(config) * config.grad_accum
        for name in (*having(FLAGS, Trait.WEIGHTS), *having(FLAGS, Trait.ROUNDING), "epochs"):
            assert getattr(read, name) == getattr(config, name)
        planned = layout.plan(read, [16_000] * facts.gpus)
        assert not any(planned.gpu_limits), "a card cannot be split once the runtime has started"
        assert set(planned.devices) <= set(config.devices or planned.devices)


def test_every_kind_of_choice_is_in_the_space():
    space = space_of(GPUS, CHOICES, grad_accum=4)
    assert values_of(space, "towers") == values_of(space, "pipeline") == {1, 2, 4}
    assert values_of(space, "strategy") == {"towers", "replicated", "mirrored", "sharded"}
    assert values_of(space, "variable_device") == {None, "balanced", "CPU:0"}
    assert values_of(space, "reduce") == {"auto", "add_n", "ring", "hierarchical"}
    assert len(values_of(space, "pack_bytes")) == 4
    space = space_of()
    assert values_of(space, "input") == {"auto", "stream", "feed"}
    assert values_of(space, "xla") == {"auto", "off"}
    assert values_of(space, "intra_op_threads") == {None, 2}
    assert values_of(space, "remat") == {(), ("*",)}
    assert values_of(space, "strategy") == {"towers"}


def test_a_fixed_order_keeps_all_that_decides_its_bits():
    space = space_of(towers=2, reduce="ordered")
    for name in ("reduce", "xla", "threads", "remat", "pipeline"):
        assert len(values_of(space, name)) == 1
    assert "sharded" not in values_of(space, "strategy")


def test_flags_that_depend_on_the_replicas_keep_them():
    split = space_of(towers=2, resident_split=True, only=("towers", "input", "pipeline"))
    assert split.everything() == [split.original]
    piped = space_of(dataclasses.replace(CPU, is_pipeline=True), ("input",), input="resident")
    assert piped.everything() == [piped.original]
    narrow = space_of(towers=2, strategy="replicated", reduce_dtype="float16", only=CHOICES)
    assert narrow.everything() == [narrow.original]


def test_a_thread_flag_is_written_only_where_it_is_not_the_default():
    settings = space_of(CPU, ("towers", "threads"), grad_accum=4).everything()
    found = {(s.towers, s.intra_op_threads) for s in settings if not s.inter_op_threads}
    assert {count for towers, count in found if towers == 4} == {None, 2, 4}
    assert {count for towers, count in found if towers == 2} == {None, 1, 2}


def test_under_spmd_it_tries_every_mesh_of_the_same_devices_and_no_towers():
    facts = dataclasses.replace(CPU, mesh_devices=4)
    space = space_of(facts, ("mesh", "towers", "xla"), strategy="spmd", mesh="data=4")
    meshes = [setting.mesh for setting in space.everything()]
    assert len(meshes) == len(set(meshes)) == 10 and "fsdp=2,model=2" in meshes
