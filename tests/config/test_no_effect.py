import pytest

from trainer import Config
from trainer.config import flagfile, no_effect
from trainer.config.schema import FLAGS


@pytest.fixture
def warnings(capsys):
    def of(config, replicas=1, start=0, end=10, decay_steps=10):
        no_effect.warn_of_replicas(config, replicas)
        no_effect.warn_of_steps(config, start, end, decay_steps)
        return capsys.readouterr().err.splitlines()

    return of


@pytest.mark.parametrize(
    ("typed", "beside", "where_it_acts"),
    [
        ("reduce=ring", {"strategy": "replicated"}, {"replicas": 2}),
        ("pack_bytes=64", {"strategy": "replicated"}, {"replicas": 2}),
        ("reduce_dtype=float16", {"strategy": "replicated"}, {"replicas": 2}),
        ("resident_split=true", {}, {"replicas": 2}),
        ("variable_device=balanced", {}, {"replicas": 2}),
        ("reshard=true", {}, {"start": 1}),
        ("stop_after=11", {}, {"end": 12}),
        ("lr_decay_steps=10", {"lr_schedule": "step"}, {"end": 11}),
        ("lr_decay_epochs=2.0", {"lr_schedule": "step"}, {"decay_steps": 9}),
    ],
)
def test_only_a_typed_flag_with_no_effect_is_told(warnings, tmp_path, typed, beside, where_it_acts):
    config = Config(**dict([typed.split("=")]), **beside)
    (line,) = warnings(config)
    assert line.startswith(f"warning: --{typed} has no ") and line.endswith("or drop the flag.")
    assert warnings(config, **where_it_acts) == []
    (tmp_path / "flags.cfg").write_text(flagfile.text(config))
    assert warnings(Config(config=tmp_path)) == []


def test_values_that_suit_one_replica_are_not_told(warnings):
    defaults = {"reduce": "auto", "pack_bytes": 0, "resident_split": False, "reshard": False}
    assert warnings(Config(strategy="replicated", **defaults)) == []
    assert warnings(Config(variable_device="CPU:0")) == []
    assert not FLAGS["reduce"].needs_replicas("ordered")
