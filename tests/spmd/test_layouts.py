"""--mesh and --layout, and the layouts that weights get by default."""

import math
import subprocess
import sys

import numpy as np
import pytest

from tests.support import as_argv, toy
from trainer import Config, UsageError
from trainer.config import mesh
from trainer.spmd import layouts
from trainer.spmd.stablehlo import Module

SHAPES = {
    "table/embeddings": (65, 8),
    "attend/query/kernel": (8, 4, 2),
    "attend/query/bias": (4, 2),
    "attend/attention_output/kernel": (4, 2, 8),
    "conv/kernel": (3, 3, 8, 16),
    "conv/bias": (16,),
    "norm/gamma": (16,),
    "dense/kernel": (16, 6),
    "dense/bias": (6,),
}


def chosen(rules="", **sizes):
    found = layouts.choose(SHAPES, dict.fromkeys(mesh.AXES, 1) | sizes, mesh.rules(rules))
    return [mesh.spelled(axes) for axes in found.values()]


def test_products_are_split_in_pairs_and_fsdp_takes_what_is_left():
    assert chosen(fsdp=2, model=2) == [
        *("-:model+fsdp", "fsdp:model:-", "model:fsdp", "model:-:fsdp"),
        *("-:-:fsdp:model", "model", "-", "model:fsdp", "-"),
    ]
    assert set("".join(chosen(data=4, sequence=2))) == {"-", ":"}


def test_the_first_rule_that_matches_wins():
    found = chosen("conv/bias=data+fsdp,conv=-,dense/kernel=-:model", data=2, fsdp=2, model=2)
    assert found[4:] == ["-", "data+fsdp", "-", "-:model", "-"]


@pytest.mark.parametrize("seed", range(20))
def test_any_weight_is_split_evenly_and_by_each_axis_once(seed):
    random = np.random.default_rng(seed)
    sizes = {name: int(random.integers(1, 5)) for name in mesh.AXES}
    shapes = {
        path: tuple(random.integers(1, 13, random.integers(0, 4)).tolist()) for path in SHAPES
    }
    for path, axes in layouts.choose(shapes, sizes, ()).items():
        names = [name for own in axes for name in own]
        assert len(names) == len(set(names))
        for size, own in zip(shapes[path], axes, strict=True):
            assert size % math.prod(sizes[name] for name in own) == 0


@pytest.mark.parametrize(
    ("rules", "message"),
    [
        ("dens/kernel=-:model", "matches no weight.*dense/kernel"),
        ("dense=-,dense/bias=model", "earlier rules"),
        ("dense=-:model", "matches dense/bias, of shape"),
        ("table=model:-", "split 65 values of table/embeddings into 2 parts"),
    ],
)
def test_a_rule_that_cannot_hold_is_refused(rules, message):
    with pytest.raises(UsageError, match=message):
        chosen(rules, model=2)


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ({"mesh": "date=2"}, "no axis 'date'.*data"),
        ({"mesh": "data=0"}, "whole number"),
        ({"mesh": "data=2", "strategy": "towers"}, "needs --strategy=spmd"),
        ({"layout": "kernel"}, "PATTERN=AXES"),
        ({"layout": "kernel=model:model"}, "twice"),
        ({"towers": 2}, "--mesh and --layout say"),
        ({"pipeline": 2}, "--mesh and --layout say"),
        ({"reduce": "ordered"}, "XLA chooses"),
        ({"eager": True}, "only a compiled step"),
        ({"xla": "off"}, "only a compiled step"),
        ({"optimizer": "lazy_adam"}, "the op Unique"),
    ],
)
def test_flags_that_have_no_meaning_are_refused(flags, message):
    with pytest.raises(UsageError, match=message):
        Config(**{"strategy": "spmd"} | flags)


def test_a_flagfile_s_towers_give_way(tmp_path):
    (tmp_path / "a.cfg").write_text("--towers=2\n--xla=off\n--strategy=mirrored\n")
    config = Config(config=tmp_path / "a.cfg", strategy="spmd", mesh={"model": 2, "data": 2})
    assert (config.towers, config.xla, list(config.mesh)) == (None, "auto", ["data", "model"])


@pytest.mark.slow
def test_without_jax_the_other_strategies_train_and_this_one_says_what_to_install(tmp_path):
    code = (
        "import sys; sys.modules['jax'] = None; from trainer.cli.main import main\n"
        "print([main([*sys.argv[1:], more]) for more in ('--xla=off', '--strategy=spmd')])"
    )
    flags = as_argv(toy("plain", "plain_data", steps=1, run_dir=tmp_path))
    done = subprocess.run([sys.executable, "-c", code, *flags], capture_output=True, text=True)
    assert done.stdout.endswith("[0, 2]\n") and "tf-towers[spmd]" in done.stderr, done.stderr


def test_the_text_is_read_and_respelled_for_jax():
    module = Module(
        "module @f attributes {mhlo.input_output_alias = [{alias = {parameter_number = 1 : i64}, "
        "output_index = array<i64: 1>}]} {\n"
        'func.func @main(%arg0: tensor<2x3xui8> loc("a"), %arg1: tensor<complex<f32>> loc("b")) '
        "-> (tensor<2xi1>, tensor<bf16>) {\n"
        "%0 = stablehlo.dot %a, %b, precision = [DEFAULT, DEFAULT]\n%1 = mhlo.copy %0\n"
        "%2 = stablehlo.custom_call @trainer_rows(%1) {} : (tensor<4xf32>) -> tensor<4xf32> loc(#a)"
    )
    assert module.arguments == [((2, 3), "uint8"), ((), "complex64")]
    assert (module.results, module.replaced) == ([((2,), "bool"), ((), "bfloat16")], {1: 1})
    rounded, exact = (module.for_jax(exact, str) for exact in (False, True))
    assert (
        "mhlo" not in rounded and "sdy.sharding_constraint %1 (4,) : tensor<4xf32> loc" in rounded
    )
    assert exact == rounded.replace("DEFAULT", "HIGHEST") != rounded
