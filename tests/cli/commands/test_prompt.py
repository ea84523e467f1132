import html
import json

import numpy as np
import pytest
from scipy.special import softmax

from tests import language
from tests.cli.commands.served import run_of
from tests.language import flags, written
from tests.support import records
from trainer import Config, train
from trainer.cli.main import main
from trainer.report import page
from trainer.serving.sampling import draw

CYCLE = "<b>&é\n"  # each character has one successor


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    """A run whose text is gone."""
    folder = tmp_path_factory.mktemp("prompt")
    text = written(folder / "a.txt", CYCLE * 100)
    train(Config(**flags(text, steps=30, learning_rate=0.5, run_dir=folder / "run")))
    text.unlink()
    return folder / "run"


@pytest.fixture
def predict(capsys):
    def command(run, *argv, code=0):
        capsys.readouterr()
        assert main(["predict", str(run), *argv]) == code
        return capsys.readouterr()[bool(code)]

    return command


@pytest.mark.parametrize(("temperature", "top_k"), [(1, None), (0.5, None), (2, 2), (1, 100)])
def test_draws_follow_the_softmax(temperature, top_k):
    logits, random = np.array([0.0, 1.5, -np.inf, 1.0]), np.random.default_rng(0)
    drawn = [draw(logits, temperature, top_k, random) for _ in range(4000)]
    kept = np.where(logits >= 1, logits, -np.inf) if top_k == 2 else logits
    shares = np.bincount(drawn, minlength=4) / 4000
    np.testing.assert_allclose(shares, softmax(kept / temperature), atol=0.025)


def test_a_prompt_is_continued_beyond_the_context(run, predict):
    assert predict(run, "--prompt=\n<b", "--tokens=16", "--temperature=0") == f"\n{CYCLE * 3}\n"


def test_the_seed_decides_the_text(run, predict):
    hot = "--prompt=<", "--tokens=30", "--temperature=50"
    first, again, other = (predict(run, *hot, f"--seed={seed}") for seed in (1, 1, 2))
    assert first == again != other


@pytest.mark.parametrize(
    ("argv", "words"),
    [
        (["--prompt=<a"], "--prompt, line 1: 'a' is not among the characters"),
        (["--prompt="], "it needs some text"),
        (["--prompt=<", "--dataset=a.txt"], "--dataset would have no effect with --prompt"),
        (["--prompt=<", "--output=a.csv"], "--output would have no effect with --prompt"),
        (["--prompt=<", "--data_dir=a"], "--data_dir would have no effect with --prompt"),
        (["--dataset=a.txt", "--top_k=3"], "--top_k would have no effect without --prompt"),
        ([], "--prompt"),
    ],
)
def test_what_is_refused(run, predict, argv, words):
    assert words in predict(run, *argv, code=2)


@pytest.mark.slow
def test_a_classifier_takes_no_prompt(predict):
    assert "was not trained on a corpus" in predict(run_of("plain"), "--prompt=a", code=2)


def test_the_report_has_the_speed_and_the_sample_as_text(run):
    sample, report = (
        json.loads((run / "sample.json").read_text()),
        (run / "report.html").read_text(),
    )
    assert (sample["step"], len(sample["prompt"]), len(sample["continuation"])) == (30, 8, 300)
    assert sample["prompt"] + sample["continuation"][:20] in CYCLE * 10
    assert f"{html.escape(sample['prompt'])}</mark>{html.escape(sample['continuation'])}" in report
    last = records(run)[-1]
    assert last["tokens_per_second"] == pytest.approx(8 * last["examples_per_second"], abs=1)
    assert "tokens/s" in report


def test_a_damaged_sample_does_not_cost_the_report(run, tmp_path):
    for name in ("run.json", "flags.cfg", "metrics.jsonl"):
        (tmp_path / name).write_bytes((run / name).read_bytes())
    (tmp_path / "sample.json").write_text("{")
    assert "sample.json cannot be shown" in page.write(tmp_path).read_text()


@pytest.mark.slow
def test_a_compiled_softmax_model_needs_no_tokenizer_file_afterwards(in_tmp, predict, capsys):
    words = ["one", "two", "three"]
    tokenizer = language.word_tokenizer(in_tmp / "words.json", words)
    text = written(in_tmp / "a.txt", " ".join(words * 100))
    own = {"tokenizer": tokenizer, "model_args": "softmax=true", "steps": 40, "learning_rate": 0.5}
    summary = train(Config(**flags(text, **own), run_dir="run"))
    capsys.readouterr()
    assert main(["eval", "run", "--json"]) == 0
    assert json.loads(capsys.readouterr().out)["validation"] == summary["validation"]

    tokenizer.unlink()
    assert predict("run", "--prompt=two", "--tokens=29").split() == (words * 11)[1:31]
    assert "finds no token" in predict("run", "--prompt= ", code=2)
    assert main(["eval", "run", "--json", "--test_dataset=a.txt"]) == 0
    assert json.loads(capsys.readouterr().out)["eval"]["accuracy"] == 1
    assert main(["export", "run", "--output=served"]) == 0
    assert "three" in (in_tmp / "served/assets.extra/tokenizer.json").read_text()
