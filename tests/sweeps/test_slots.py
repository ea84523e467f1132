import pytest

from trainer import Config, UsageError
from trainer.sweeps import slots
from trainer.sweeps.slots import Machine, Slot


def machine(monkeypatch, parallel, gpus, visible=None, cores=range(9)):
    monkeypatch.setattr(slots, "count_gpus", lambda: gpus)
    monkeypatch.setattr(slots, "usable_cores", lambda: list(cores))
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    if visible:
        monkeypatch.setenv("CUDA_VISIBLE_DEVICES", visible)
    return Machine(parallel)


def test_slots_are_equal_and_apart(monkeypatch):
    assert machine(monkeypatch, 1, gpus=4).slots == [Slot()]
    assert machine(monkeypatch, 2, gpus=5).slots == [
        Slot((0, 1, 2, 3), ("0", "1")),
        Slot((4, 5, 6, 7), ("2", "3")),
    ]
    assert machine(monkeypatch, 2, gpus=0, cores=()).slots == [Slot(), Slot()]


def test_cards_come_from_those_that_are_visible(monkeypatch):
    shared = machine(monkeypatch, 2, gpus=2, visible="6, GPU-ab12").slots
    assert [slot.environment()["CUDA_VISIBLE_DEVICES"] for slot in shared] == ["6", "GPU-ab12"]


def test_what_does_not_fit_is_refused(monkeypatch):
    with pytest.raises(UsageError, match="a GPU for each run"):
        machine(monkeypatch, 3, gpus=2)
    with pytest.raises(UsageError, match="a core for each run"):
        machine(monkeypatch, 10, gpus=0)
    with pytest.raises(UsageError, match=r"no GPU:1.*a run sees 1 GPU"):
        machine(monkeypatch, 2, gpus=2).check(Config(devices="GPU:1"))
    with pytest.raises(UsageError, match="needs a GPU"):
        machine(monkeypatch, 1, gpus=0).check(Config(place="conv*=GPU:0"))
