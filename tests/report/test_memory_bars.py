import re

from trainer.report import memory

ROLES = "weights", "optimizer", "gradients", "activations", "data"


def device(name, sizes, card):
    split = dict(zip(ROLES, sizes, strict=True))
    return {"name": name, "peak_bytes": sum(sizes), "bytes_by_role": split, "card_bytes": card}


def test_bars_and_cards_are_drawn_to_one_scale():
    devices = [
        device("<CPU>", [0, 0, 0, 0, 100], None),
        device("GPU:0", [100, 200, 0, 650, 50], 800),
    ]
    audit = {"memory": {"devices": devices, "unsized_tensors": 2}}
    page = memory.section(audit, {"gpu_peak_memory_mb": {"GPU:0": 0.0009}})
    assert re.findall(r"width:([\d.]+)%", page) == ["10.00", "100.00", "80.00"]
    assert list(map(float, re.findall(r"flex:([\d.]+)", page))) == [1, 0.1, 0.2, 0.65, 0.05]
    assert "125% of a card of 800 B; measured: 900 B." in page
    assert "2 tensors" in page and "&lt;CPU&gt;" in page


def test_an_audit_of_an_earlier_release_has_no_section():
    assert memory.section({"devices": []}, {}) == memory.section({}, {}) == ""
