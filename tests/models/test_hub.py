"""Pretrained language models, against their arithmetic in NumPy."""

import contextlib
import json
import shutil
import time
from pathlib import Path

import numpy as np
import psutil
import pytest
import tensorflow as tf
from safetensors.numpy import load_file
from scipy.special import log_softmax
from trainer.input import hub
from trainer.models.hub import causal, token_loss

from tests import support
from tests.models import tiny_hub
from tests.support import largest_difference, records, saved_weights, trained_weights
from trainer import Config, DataSpec, UsageError, train
from trainer.cli.main import main
from trainer.run_folder.checkpoints import Checkpoints

pytestmark = pytest.mark.usefixtures("in_tmp")
TOKENS = np.random.default_rng(0).integers(0, 36, (2, 9))
CHATS = [("ab" * (1 + n % 3), "xyz"[: 1 + n % 3] + "q" * (n % 2)) for n in range(12)]
FLAGS = {"model": "tiny", "dataset": "chats.jsonl", "context": 24, "batch_size": 4, "xla": "off"}
FLAGS |= {"learning_rate": 0.01, "validation_split": 0.25}


def made(kind, **changes):
    tensors = tiny_hub.save(Path("tiny"), kind, **changes)
    rows = ({"prompt": prompt, "completion": answer} for prompt, answer in CHATS)
    Path("chats.jsonl").write_text("\n".join(map(json.dumps, rows)))
    return tensors


def built():
    return causal.build(DataSpec((9,), None, "int64", (9,)), f"hf:{Path('tiny').absolute()}").model


def ids(*words):
    return [tiny_hub.WORDS.index(w) for word in words for w in ([word] if "<" in word else word)]


def answers_loss(kind, tensors, chats):
    losses = []
    for prompt, answer in chats:
        asked, said = ids("<user>", prompt, "<end>", "<assistant>"), ids(answer, "<end>")
        chances = log_softmax(tiny_hub.logits(kind, tensors, asked + said), 1)
        losses += [-chances[len(asked) - 1 + n, token] for n, token in enumerate(said)]
    return np.mean(losses)


@pytest.mark.parametrize("kind", tiny_hub.CONFIGS)
def test_logits_whole_packed_and_from_the_cache(kind):
    tensors, model = made(kind), built()
    wanted = [tiny_hub.logits(kind, tensors, row) for row in TOKENS]
    np.testing.assert_allclose(model(TOKENS), wanted, atol=2e-5)
    positions = np.array([[*range(5), *range(4)]])
    packed = model({"tokens": np.array([[*TOKENS[0, :5], *TOKENS[1, :4]]]), "positions": positions})
    np.testing.assert_allclose(packed[0], [*wanted[0][:5], *wanted[1][:4]], atol=2e-5)
    caches = model.empty_caches()
    for start, stop in (0, 5), (5, 6), (6, 9):
        found, caches = model.decoded(tf.constant(TOKENS[:1, start:stop]), caches)
        np.testing.assert_allclose(found, wanted[0][stop - 1], atol=2e-5)


@pytest.mark.parametrize("trains", [True, False])
def test_the_loss_in_blocks_is_the_loss_at_once(trains, monkeypatch):
    states, table = (
        tf.random.stateless_normal(s, (1, 2), dtype="float64") for s in ((2, 9, 4), (36, 4))
    )
    factors = np.arange(18.0).reshape(2, 9)

    def results():
        @tf.function(autograph=False)
        def traced(states, table):
            losses = token_loss.token_losses(states, table, tf.constant(TOKENS), trains)
            return losses, *tf.gradients(losses * factors, [states, table][: 1 + trains])

        kinds = {
            op.type for op in traced.get_concrete_function(states, table).graph.get_operations()
        }
        return traced(states, table), "StatelessWhile" in kinds or "While" in kinds

    wanted, has_loop = results()
    assert not has_loop
    monkeypatch.setattr(token_loss, "MOST_LOGITS", 5 * 36)
    found, has_loop = results()
    assert has_loop
    for own, theirs in zip(found, wanted, strict=True):
        np.testing.assert_allclose(own, theirs, atol=1e-12)


@pytest.mark.parametrize(
    ("kind", "changes", "message"),
    [
        (
            "llama",
            {"model_type": "gemma", "architectures": ["GemmaForCausalLM"]},
            "a GemmaForCausalLM",
        ),
        ("llama", {"hidden_act": "gelu"}, "hidden_act='gelu'"),
        ("llama", {"rope_scaling": {"type": "yarn"}}, "'yarn'"),
        ("llama", {"num_hidden_layers": 1}, "tensor model.layers.1"),
        ("llama", {"intermediate_size": 5}, r"of shape \(5, 8\)"),
        ("llama", {"max_position_embeddings": 8}, "has 8 positions"),
        ("gpt2", {"scale_attn_by_inverse_layer_idx": True}, "scale_attn_by"),
    ],
)
def test_what_would_be_computed_otherwise_is_refused(kind, changes, message):
    made(kind, **changes)
    with pytest.raises(UsageError, match=message):
        built()


def test_an_adapter_learns_the_answers_and_is_all_that_the_run_keeps(capsys):
    tensors = made("llama")
    flags = FLAGS | {"lora": 2, "lora_alpha": 6, "steps": 6, "validation_split": 0}
    flags |= {"eval_sets": "all=chats.jsonl", "log_every": 1, "batch_size": 16}
    summary = train(Config(**flags, run_dir="run", towers=2))
    assert all("/lora_kernel_" in path for path in saved_weights("run"))
    assert Checkpoints(Path("run")).open("latest").weights.keys() == saved_weights("run").keys()
    assert summary["eval_all"]["loss"] < answers_loss("llama", tensors, CHATS) - 0.01

    assert main(["export", "run", "--format=hf", "--output=merged"]) == 0
    assert main(["export", "run", "--format=hf", "--adapter", "--output=adapter"]) == 0
    merged, factors = (
        load_file("merged/model.safetensors"),
        load_file("adapter/adapter_model.safetensors"),
    )
    assert answers_loss("llama", merged, CHATS) == pytest.approx(summary["eval_all"]["loss"], 1e-5)
    name = "model.layers.1.self_attn.k_proj"
    a, b = (factors[f"base_model.model.{name}.lora_{letter}.weight"] for letter in "AB")
    np.testing.assert_allclose(
        merged[f"{name}.weight"] - tensors[f"{name}.weight"], 3 * b @ a, atol=1e-6
    )

    tokens = asked = ids("<user>", "ab", "<end>", "<assistant>")
    while len(tokens) < len(asked) + 5 and (
        best := tiny_hub.logits("llama", merged, tokens)[-1, :32].argmax()
    ):
        tokens = [*tokens, best]
    capsys.readouterr()
    assert main(["predict", "run", "--prompt=ab", "--temperature=0", "--tokens=5"]) == 0
    assert (
        capsys.readouterr().out == "".join(tiny_hub.WORDS[n] for n in tokens[len(asked) :]) + "\n"
    )

    tiny_hub.save(Path("tiny"), "llama", seed=1)
    assert main(["predict", "run", "--prompt=ab"]) == 2
    assert "trained on another" in capsys.readouterr().err


@pytest.mark.slow
def test_adapters_resume_and_are_merged_into_a_model_without_them():
    made("gpt2")
    flags = FLAGS | {"lora": 2, "steps": 4, "lora_layers": "*c_attn"}
    train(Config(**flags, run_dir="run", stop_after=2))
    loss = train(Config(**flags, run_dir="run"))["eval"]["loss"]
    whole = trained_weights(**flags)
    assert len(saved_weights("run")) == 4
    assert (
        largest_difference(saved_weights("run"), {p: whole[p] for p in saved_weights("run")}) < 1e-6
    )
    assert main(["export", "run", "--format=hf", "--output=merged"]) == 0
    still = FLAGS | {"steps": 1, "learning_rate": 0}
    for n, start in enumerate(
        [{"init_from": "run"}, {"init_from": "merged/model.safetensors"}, {"model": "merged"}]
    ):
        found = train(Config(**still | start, run_dir=f"plain{n}"))["eval"]["loss"]
        assert found == pytest.approx(loss, 1e-5)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("kind", "flags"),
    [
        ("llama", {"strategy": "sharded", "towers": 2, "lora": 2}),
        ("gpt2", {"pipeline": 2, "grad_accum": 2, "model_args": "dropout=0.2"}),
        ("mistral", {"towers": 2, "remat": "block*", "xla": "on"}),
    ],
)
def test_the_ways_to_run_agree_with_the_loss_in_blocks(kind, flags, monkeypatch):
    made(kind)
    common = FLAGS | {"steps": 3, "optimizer": "momentum"}
    common |= {name: flags[name] for name in flags.keys() & {"lora", "model_args"}}
    wanted = trained_weights(**common)
    monkeypatch.setattr(token_loss, "MOST_LOGITS", 10 * 36)
    assert largest_difference(trained_weights(**common | flags), wanted) < 1e-5


@pytest.mark.slow
def test_a_plain_text_is_read_with_the_model_s_tokenizer_and_keras_agrees():
    tensors = made("qwen2")
    Path("book.txt").write_text("the quick brown fox\n" * 40)
    flags = FLAGS | {"dataset": "book.txt", "context": 20, "steps": 1, "learning_rate": 0}
    summary = train(Config(**flags, run_dir="run"))
    tokens = ids("\nthe quick brown fox\n")
    chances = log_softmax(tiny_hub.logits("qwen2", tensors, tokens[:-1]), 1)
    assert summary["eval"]["loss"] == pytest.approx(-chances[range(20), tokens[1:]].mean(), 1e-5)
    assert records("run")[-1]["tokens_per_second"]
    assert (
        main(
            [
                "verify",
                "--model=tiny",
                "--dataset=chats.jsonl",
                "--context=24",
                "--lora=2",
                "--only=keras",
            ]
        )
        == 0
    )


@pytest.mark.slow
@pytest.mark.parametrize("towers", [1, 2])
def test_an_audit_needs_neither_the_weights_nor_their_memory(towers):
    made("llama")
    Path("tiny/model.safetensors").unlink()
    wide, config = 10**7, json.loads(Path("tiny/config.json").read_text())
    config |= {"intermediate_size": wide, "hidden_size": 8, "num_hidden_layers": 2}
    Path("tiny/config.json").write_text(json.dumps(config))
    flags = ["--model=tiny", "--dataset=chats.jsonl", "--context=24", "--batch_size=2"]
    flags += ["--towers=2", "--strategy=sharded"] * (towers > 1)
    process = support.start("audit", *flags, "--target=GPU", "--strict")
    watched, most = psutil.Process(process.pid), 0
    with contextlib.suppress(psutil.NoSuchProcess):
        while process.poll() is None:
            most = max(most, watched.memory_info().rss)
            time.sleep(0.02)
    output = process.communicate()[0]
    assert process.returncode == 0, output
    devices = json.loads(Path("audit.json").read_text())["devices"]
    state = sum(each["variable_bytes"] for each in devices)
    assert state == pytest.approx(3 * 4 * (2 * 3 * 8 * wide), 0.01) and 0 < most < state / 3


def test_a_run_keeps_to_its_revision_when_the_hub_moves_on(monkeypatch, tmp_path):
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(tmp_path))
    repository, first, second = tmp_path / "models--own--tiny", "a" * 40, "b" * 40
    (repository / "refs").mkdir(parents=True)
    made("gpt2")
    for commit in first, second:
        shutil.copytree("tiny", repository / "snapshots" / commit)
    (repository / "refs" / "main").write_text(second)
    assert hub.pinned("hf:own/tiny", None) == f"hf:own/tiny@{second}"
    assert hub.pinned("hf:own/tiny", f"hf:own/tiny@{first}") == f"hf:own/tiny@{first}"
    with pytest.raises(UsageError, match=f"the revision {'c' * 40} of own/tiny"):
        hub.file(f"hf:own/tiny@{'c' * 40}", "config.json")


@pytest.mark.slow
def test_a_real_model_knows_english(monkeypatch):
    monkeypatch.delenv("TRAINER_OFFLINE", raising=False)
    name = "hf:distilbert/distilgpt2"
    try:
        hub.file(name, "model.safetensors")
    except UsageError as error:
        pytest.skip(f"The Hub cannot be reached: {error}")
    from trainer.input.vocabulary import Tokenizer

    assert hub.optional(name, "chat_template.jinja") is None
    known = Tokenizer(hub.file(name, "tokenizer.json"))
    tokens = known.encode("Monday, Tuesday, Wednesday, Thursday,", "")[None].astype("int64")
    shape = tokens.shape[1:]
    model = causal.build(DataSpec(shape, None, "int64", shape), name).model
    assert known.decode([int(np.argmax(model(tokens)[0, -1]))]) == " Friday"
