import json

import pytest

from tests.support import ROOT, as_argv, toy
from trainer.audit import kernels, result
from trainer.cli.main import main
from trainer.config.layers import BUILT_IN_MODELS

FAULTS = ROOT / "tests" / "audit" / "faults.py"
PLAIN = toy("plain", "plain_data", xla="off")
needs_cuda_build = pytest.mark.skipif(not kernels.knows_gpus(), reason="needs a build with CUDA")


def written(path):
    return json.loads(path.read_text())


@needs_cuda_build
@pytest.mark.parametrize("model", BUILT_IN_MODELS)
def test_no_built_in_model_leaves_the_gpu(model, in_tmp):
    dataset = "fashion_sample"
    if model == "gpt":
        dataset = ROOT / "tests" / "gpu" / "corpus.txt"
    if model == "text_classifier":
        dataset = in_tmp / "reviews.csv"
        rows = [f"a {word} film number {i},{word}" for i in range(100) for word in ("good", "bad")]
        dataset.write_text("\n".join(["text,label", *rows]))
    flags = [f"--model={model}", f"--dataset={dataset}", "--target=GPU", "--strict"]
    assert main(["audit", *flags]) == 0
    audit = written(in_tmp / "audit.json")
    assert [device["name"] for device in audit["devices"]] == ["GPU:0"]
    assert (audit["transfers"], audit["moved"], audit["host_bytes_per_step"]) == ([], [], 0)
    if model.startswith("cifar"):  # a CPU would run convolutions without XLA
        assert audit["xla"] == "step"


@needs_cuda_build
def test_strict_fails_on_a_finding_and_a_prediction_says_that_it_is_one(in_tmp, capsys):
    flags = as_argv(PLAIN | {"model": f"{FAULTS}:no_kernel", "target": "gpu"})
    assert main(["audit", *flags, "--strict", "--output=out/gpu.json"]) == 1
    said = capsys.readouterr().out
    for words in ("PREDICTED for GPU:0", "1 predicted finding", "no_kernel in layer planted"):
        assert words in said
    audit = written(in_tmp / "out" / "gpu.json")
    assert (audit["format_version"], audit["target"], audit["predicted"]) == (2, "GPU", True)
    assert main(["audit", *flags]) == 0


def test_dump_hlo_writes_the_step_with_its_variables_as_arguments(in_tmp):
    flags = as_argv(PLAIN | {"xla": "on", "input": "feed"})
    assert main(["audit", *flags, "--dump_hlo", "--output=out"]) == 0
    program = (in_tmp / "out" / "step.mlir").read_text()
    (signature,) = [line for line in program.splitlines() if "@main(" in line]
    assert "tensor<6x5xf32>" in signature and "stablehlo.dot" in program
    # Were the window's first step a constant, XLA would compile anew for each window.
    assert "@main(%arg0: tensor<i64>" in signature
    assert "mhlo.input_output_alias" in program
    assert written(in_tmp / "out" / "audit.json")["predicted"] is False


def test_dump_hlo_takes_a_convolution_with_accumulation(in_tmp):
    flags = toy("convolving", "image_data", xla="on", grad_accum=3, batch_size=12)
    assert main(["audit", *as_argv(flags), "--dump_hlo"]) == 0
    program = (in_tmp / "step.mlir").read_text()
    assert "stablehlo.while" in program and "stablehlo.convolution" in program


@pytest.mark.parametrize(
    ("flag", "words"),
    [
        ("--dump_hlo", "XLA is off"),
        ("--run_dir=x", "would ignore --run_dir"),
        ("--target=TPU", "Valid: GPU"),
        ("--strategy=multi_worker", "starts no cluster"),
        ("--devices=GPU:0", "needs a GPU"),
        ("--output=notes.txt", "name a .json file"),
    ],
)
def test_refusals(flag, words, in_tmp, capsys):
    assert main(["audit", *as_argv(PLAIN), flag]) == 2
    assert words in capsys.readouterr().err
    assert not list(in_tmp.iterdir())


def test_a_run_writes_its_audit_and_tells_of_a_finding(in_tmp, capsys):
    flags = PLAIN | {"model": f"{FAULTS}:retracing_callback", "input": "feed", "run_dir": "run"}
    assert main(as_argv(flags)) == 0
    audit = written(in_tmp / "run" / "audit.json")
    assert [finding["kind"] for finding in audit["findings"]] == ["python_callback", "retracing"]
    assert "2 findings, first python_callback in layer planted" in capsys.readouterr().out
    assert main(as_argv(flags)) == 0  # it has no step left to run
    assert written(in_tmp / "run" / "audit.json") == audit


def test_a_fault_in_the_audit_does_not_lose_the_run(in_tmp, capsys, monkeypatch):
    monkeypatch.setattr(result, "audit", lambda *_: 1 / 0)
    assert main(as_argv(PLAIN | {"run_dir": "run"})) == 0
    assert written(in_tmp / "run" / "summary.json")["status"] == "finished"
    assert "audit.json is not written" in capsys.readouterr().err


def test_a_convolution_s_fused_bias_gradient_counts_as_a_gradient(in_tmp):
    assert main(["audit", *as_argv(toy("convolving", "image_data", towers=2)), "--strict"]) == 0
    transfers = json.loads((in_tmp / "audit.json").read_text())["transfers"]
    total = {
        kind: sum(t["bytes"] for t in transfers if t["kind"] == kind)
        for kind in ("weights", "gradients")
    }
    assert all(t["expected"] for t in transfers)
    assert total == {
        "weights": 4 * (3 * 3 * 3 * 16 + 16 + 16 * 3 + 3),
        "gradients": 4 * (3 * 3 * 3 * 16 + 16 + 16 * 3 + 3),
    }
