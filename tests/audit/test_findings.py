from pathlib import Path

import pytest

from tests.audit.faults import ROWS

FAULTS = Path(__file__).with_name("faults.py")
PINNABLE = ("no_kernel", "copied_each_step")


def planted(name):
    return f"{FAULTS}:{name}"


def found(audit):
    return [(finding["kind"], finding["layer"]) for finding in audit["findings"]]


@pytest.mark.parametrize(
    ("fault", "kind", "words", "cost"),
    [
        ("no_kernel", "no_kernel", "Eig has no GPU kernel.", 13 * 36 * 4 + 13 * 6 * 8),
        ("no_kernel_for_type", "no_kernel", "GatherV2 has no GPU kernel for uint8", 2 * 13 * 6),
        ("own_device", "on_host", "puts Tanh on the CPU", 2 * 13 * 6 * 4),
        ("nested", "no_kernel", "Eig", 13 * 36 * 4 + 13 * 6 * 8),
        ("host_int32", "host_int32", "AddV2", 13 * 6 * 500 * 4),
        ("int32_weight", "host_int32", "planted/counts is int32[20000]", 20000 * 4),
        ("copied_each_step", "copied_each_step", "from CPU:0 to GPU:0", ROWS * 100 * 4),
        ("large_constant", "large_constant", "float32[1000,300]", 1000 * 300 * 4),
        ("python_callback", "python_callback", "calls Python 1 time", 2 * 13 * 6 * 4),
        ("retracing", "retracing", "`shift` was traced 6 times", 0),
    ],
)
def test_a_planted_fault_is_predicted_with_its_layer(predict, fault, kind, words, cost):
    audit = predict(planted(fault))
    assert found(audit) == [(kind, "planted")]
    (finding,) = audit["findings"]
    assert words in finding["message"]
    assert finding["cost_bytes"] == cost
    assert finding["predicted"]
    assert ("--place=planted=CPU:0" in finding["remedy"]) == (kind in (*PINNABLE, "on_host"))


def test_a_fallback_is_listed_as_moved_and_its_traffic_as_unexpected(predict):
    audit = predict(planted("no_kernel_for_type"))
    (moved,) = audit["moved"]
    assert (moved["layer"], moved["asked"], moved["ran"]) == ("planted", "GPU:0", "CPU:0")
    assert "uint8" in moved["why"]
    assert [(t["source"], t["bytes"], t["expected"]) for t in audit["transfers"]] == [
        ("CPU:0", 13 * 6, False),
        ("GPU:0", 13 * 6, False),
    ]
    assert audit["host_bytes_per_step"] == 13 * 6
    assert "Cast its input to float32" in audit["findings"][0]["remedy"]


@pytest.mark.parametrize("fault", PINNABLE)
def test_the_pin_that_a_remedy_offers_clears_the_finding(predict, fault):
    assert found(predict(planted(fault), place="planted=CPU:0")) == []


def test_xla_has_kernels_that_the_gpu_lacks(predict):
    audit = predict(planted("no_kernel_for_type"), xla="auto")
    assert (audit["xla"], found(audit), audit["transfers"]) == ("step", [], [])


def test_the_op_that_stops_xla_is_named(predict):
    audit = predict(planted("not_compiled"), xla="auto")
    assert found(audit) == [("not_compiled", "planted")]
    assert "SparseTensorDenseMatMul" in audit["findings"][0]["message"]


def test_faults_that_a_cpu_has_too_are_found_in_the_placed_graph(measure):
    audit = measure(planted("float64"))
    assert found(audit) == [("float64", "planted")]
    assert not audit["findings"][0]["predicted"]
    audit = measure(planted("copied_each_step"), towers=2)
    assert found(audit) == [("copied_each_step", "planted")]
    assert audit["findings"][0]["cost_bytes"] == ROWS * 100 * 4


def test_a_bucket_of_float64_weights_is_no_finding_of_its_own(predict):
    assert found(predict(planted("float64"), towers=2)) == [("float64", "planted")]


def test_float64_everywhere_is_one_finding(predict):
    (finding,) = predict(precision="float64", xla="auto")["findings"]
    assert (finding["kind"], finding["layer"]) == ("float64", "hidden")
    assert "--precision=float32" in finding["remedy"]


def test_findings_are_ranked_and_one_outside_any_layer_names_its_op(predict):
    audit = predict(planted("several"))
    assert found(audit) == [("large_constant", "planted"), ("float64", None)]
    assert "(at tower_0/forward/Sum)" in audit["findings"][1]["message"]


def test_retracing_while_steps_run(measure):
    assert found(measure(planted("retracing_callback"))) == [
        ("python_callback", "planted"),
        ("retracing", "planted"),
    ]
    (finding,) = measure("plain", planted("retracing_data"))["findings"]
    assert "`_filled` was traced" in finding["message"]


def test_text_stays_on_the_host_and_only_work_on_it_is_a_finding(predict):
    audit = predict(planted("text_in_step"), planted("text_data"))
    assert found(audit) == [("no_kernel", "planted")]
    assert "`encode`" in audit["findings"][0]["remedy"]
    assert audit["moved"] == []  # Keras asks for the CPU itself


def test_feeding_the_whole_data_set_each_step(predict):
    audit = predict(data="image_data", batch_size=120, input="feed")
    assert found(audit) == [("copied_each_step", None)]
    assert audit["findings"][0]["remedy"] == "Use --input=resident."


@pytest.mark.parametrize(
    "flags",
    [
        {"optimizer": "adamw", "weight_decay": 0.1, "lr_schedule": "cosine", "warmup_steps": 2},
        {"optimizer": "lazy_adam", "clip_norm": 1, "ema": 0.9, "grad_accum": 2},
        {"precision": "mixed_float16", "optimizer": "sgd", "lr_schedule": "step"},
        {"precision": "mixed_bfloat16", "strategy": "replicated", "towers": 2, "reduce": "ring"},
    ],
)
def test_the_engine_has_a_gpu_kernel_for_all_that_it_does(predict, flags):
    audit = predict("mixed", "mixed_data", **flags)
    assert (audit["findings"], audit["moved"], audit["host_bytes_per_step"]) == ([], [], 0)
    assert all(transfer["expected"] for transfer in audit["transfers"])
