"""text_classifier through the engine: strategies, sparse updates, resume, threshold and export."""

import csv
import json
import shutil

import numpy as np
import pytest
import tensorflow as tf
from trainer.input.loading import open_data
from trainer.models.text_classifier import build

import trainer
from tests.support import (
    ROOT,
    as_argv,
    homes_by_key,
    largest_difference,
    saved_weights,
    trained_weights,
)
from trainer import Config, DataSpec, UsageError
from trainer.assembly.experiment import open_experiment
from trainer.cli.main import main

BUCKETS = 70_001  # with 16 dimensions, large enough to be read in place


@pytest.fixture
def kind(request, flags):
    """The flags of a short run on this kind of embedding."""
    if request.param == "hashed":
        return flags | {"model_args": f"buckets={BUCKETS},max_words=6"}
    source, _, tuned = request.param.partition("+")
    path = request.getfixturevalue(source)
    return flags | {"embeddings": str(path), "model_args": f"fine_tune={bool(tuned)}"}


def kinds(*names):
    return pytest.mark.parametrize("kind", names, indirect=True)


def table_of(weights):
    return next(array for path, array in weights.items() if len(array.shape) == 2 and "emb" in path)


@kinds("hashed", "saved_model+tuned")
def test_every_strategy_gives_the_weights_of_accumulation(kind):
    kind |= {"clip_norm": 0.5, "weight_decay": 0.01}
    accumulated = trained_weights(**kind, grad_accum=2)
    for way in ({"strategy": "mirrored"}, {"devices": "CPU:1,CPU:2", "place": "embedding=CPU:0"}):
        assert largest_difference(trained_weights(**kind, towers=2, **way), accumulated) < 1e-5


def ops_that_give(shape, experiment):
    """The loop's ops whose output has this shape. For a table: copies, and dense gradients."""
    graph = experiment.loop.function.graph.as_graph_def(add_shapes=True)
    nodes = [*graph.node, *(node for f in graph.library.function for node in f.node_def)]
    return [
        node.name
        for node in nodes
        for output in node.attr["_output_shapes"].list.shape
        if tuple(size.size for size in output.dim) == shape
    ]


@kinds("hashed", "glove+tuned", "saved_model+tuned")
def test_a_table_on_the_host_is_never_copied_and_only_seen_rows_move(kind):
    preset = {"config": "text_embedding_on_cpu", "devices": "CPU:1,CPU:2"}
    with open_experiment(Config(**kind, **preset)) as experiment:
        tables = []
        for steps in (0, 1, 1):
            experiment.advance(steps)
            tables.append(table_of(experiment.network.values()))
        assert ops_that_give(tables[0].shape, experiment) == []
        # TensorFlow's optimiser can still turn a gather into a read of the whole table.
        graphs = [graph for placed in experiment.loop.placed for graph in placed.partition_graphs]
        ops = {node.op for g in graphs for node in g.node if "layer.embedding." in node.name}
        assert "ResourceGather" in ops
        assert "ReadVariableOp" not in ops
        for (
            key
        ) in experiment.state.variables():  # the table's moments are there too, and nothing else
            assert (homes_by_key(experiment)[key] == ["CPU:0"]) == ("/embedding/" in key)

    # 13 texts hold 13 x 11 ids at most. Plain Adam's momentum would move all of them again.
    moved, moved_next = np.diff(tables, axis=0).any(axis=2)
    assert 0 < moved.sum() <= 13 * 11
    assert (moved & ~moved_next).any()


@kinds("hashed", "saved_model+tuned")
def test_plain_adam_does_touch_the_whole_table(kind):
    with open_experiment(Config(**kind, optimizer="adam")) as experiment:
        experiment.compile()
        assert ops_that_give(table_of(experiment.network.values()).shape, experiment)


@kinds("hashed", "saved_model+tuned", "encoder")
@pytest.mark.slow
def test_a_resumed_run_ends_with_the_same_weights(kind, tmp_path):
    whole = trainer.train(Config(**kind, run_dir=tmp_path / "whole"))
    trainer.train(Config(**kind, run_dir=tmp_path / "parts", stop_after=5))
    parts = trainer.train(Config(**kind, run_dir=tmp_path / "parts"))
    weights = saved_weights(tmp_path / "whole")
    assert largest_difference(saved_weights(tmp_path / "parts"), weights) == 0
    assert parts["eval"] == whole["eval"]


@kinds("hashed", "glove", "glove+tuned", "saved_model", "saved_model+tuned")
def test_predict_and_an_export_repeat_the_test_figures(kind, write_texts, tmp_path, capsys):
    test, run = write_texts(rows=60, seed=1), tmp_path / "run"
    # The recipe's test split gives way to the file.
    summary = trainer.train(Config(**kind, test_dataset=test, run_dir=run))
    assert summary["eval"]["examples"] == 60
    assert summary["eval"]["auc"] > 0.75
    assert main(["predict", str(run), f"--dataset={test}", f"--output={tmp_path}/p.npz"]) == 0
    assert main(["export", str(run), f"--output={tmp_path}/export"]) == 0
    with test.open() as file:
        texts, labels = zip(*list(csv.reader(file))[1:], strict=True)
    exported = tf.saved_model.load(str(tmp_path / "export"))(tf.constant(texts))
    with np.load(tmp_path / "p.npz") as predicted:
        assert exported["probabilities"].numpy() == pytest.approx(
            predicted["probabilities"], abs=1e-5
        )
        assert list(exported["class_id"].numpy()) == list(predicted["class_id"])
        called = predicted["class_id"] == 1
        assert list(called) == list(
            predicted["probabilities"][:, 1] >= summary["eval"]["threshold"]
        )
    spam = np.equal(labels, "spam")
    assert 2 * np.sum(spam & called) / (spam.sum() + called.sum()) == pytest.approx(
        summary["eval"]["f1"]
    )
    capsys.readouterr()
    assert main(["eval", str(run), f"--test_dataset={test}", "--json"]) == 0
    assert json.loads(capsys.readouterr().out)["eval"] == pytest.approx(summary["eval"])


@pytest.mark.parametrize("positive", [0, 1])
def test_only_validation_moves_the_threshold_and_predict_follows_it(positive):
    task = build(DataSpec((), 2, "string", (), ("a", "b")), buckets=9, positive="ab"[positive])

    def values(log_odds, is_positive):
        logits = np.outer(log_odds, np.eye(2)[positive]).astype(np.float32)
        labels = np.where(is_positive, positive, 1 - positive)
        return {"loss": np.ones(len(labels)), "logits": logits, "labels": labels}

    def predicted():
        return int(task.predict(task.encode(tf.constant(["x"])))["class_id"][0])

    test = values([-6, -3, 5], [False, False, True])
    assert task.summarize(test, "test")["threshold"] == 0.5
    assert task.summarize(values([-5, -3], [False, True]), "validation")["f1"] == 1
    figures = task.summarize(test, "test")
    assert (figures["precision"], figures["recall"]) == (0.5, 1)
    assert figures["threshold"] == pytest.approx(1 / (1 + np.exp(4)))
    assert predicted() == positive  # an untrained model's log-odds are near 0
    task.summarize(values([3, 5], [False, True]), "validation")
    assert predicted() == 1 - positive


@pytest.mark.parametrize("precision", ["float64", "mixed_bfloat16"])
def test_three_classes_are_learned(flags, write_texts, glove, precision):
    own = {"dataset": write_texts("abc", noise=0), "steps": 60, "precision": precision}
    config = Config(**flags | own, embeddings=glove, model_args="fine_tune=true,buckets=9")
    with open_experiment(config) as experiment:
        experiment.advance(60)
        figures = experiment.evaluate()["test"]
    assert figures["f1"] > 0.9
    assert "threshold" not in figures


def test_the_embeddings_rate_scales_its_step_alone(flags):
    def first_step(rate):
        config = Config(**flags, model_args=f"buckets=99,embedding_rate={rate}")
        with open_experiment(config) as experiment:
            before = experiment.network.values()
            experiment.advance(1)
            after = experiment.network.values()
        return [
            np.abs(after[p] - before[p]).max()
            for p in ("embedding/table/embeddings", "logits/bias")
        ]

    assert first_step(0.1) == pytest.approx([0.002, 0.02], rel=0.01)  # Adam first moves by its rate


def test_a_run_is_refused_beside_other_vectors_of_the_same_name(flags, glove, tmp_path, capsys):
    path = shutil.copy(glove, tmp_path / "vectors.txt")
    assert main(as_argv(flags | {"embeddings": path, "run_dir": tmp_path / "run"})) == 0
    assert "vectors.txt has 9" in capsys.readouterr().out
    path.write_text(path.read_text().replace("au ", "zz "))
    assert main(["eval", str(tmp_path / "run")]) == 2
    assert "embeddings_file/checksum" in capsys.readouterr().err


def test_a_run_keeps_the_code_page_that_was_found(flags, glove, tmp_path, monkeypatch):
    first = glove.read_text().splitlines()[0].partition(" ")[2]
    (path := tmp_path / "v.txt").write_bytes(glove.read_bytes() + f"où {first}\n".encode("cp1252"))
    assert main(as_argv(flags | {"embeddings": path, "run_dir": tmp_path / "run"})) == 0
    monkeypatch.setattr("chardet.detect", lambda *_, **__: {"encoding": "cp1251"})
    monkeypatch.setenv("TRAINER_CACHE", str(tmp_path / "another"))
    assert main(["eval", str(tmp_path / "run")]) == 0


def test_cut_texts_and_vectors_of_another_language_are_told(flags, tmp_path, capsys):
    with open_experiment(Config(**flags, model_args="buckets=9,max_words=3")):
        assert "173 of 173 training texts reach max_words=3" in capsys.readouterr().out
    (path := tmp_path / "v.txt").write_text("und 1 2\n")
    with pytest.raises(UsageError, match="no vector for any word"):
        trained_weights(**flags, embeddings=path)


def test_only_a_recipes_hold_out_gives_way(flags):
    config, data = open_data(Config(**flags, test_dataset=flags["dataset"]))
    assert (config.test_split, len(data.dataset.test), len(data.dataset.validation)) == (0, 240, 36)
    with pytest.raises(UsageError, match="both give a test set"):
        open_data(Config(**flags, test_dataset=flags["dataset"], test_split=0.1))


def test_no_dataset_asks_for_a_text_file(in_tmp, capsys):
    assert main(["--model=text_classifier"]) == 2
    assert "--dataset=train.csv" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("source", "options", "message"),
    [
        (None, {"fine_tune": True}, "needs --embeddings"),
        (None, {"max_vectors": 5}, "max_vectors would have no effect on learned"),
        (None, {"dim": 0}, "dim=0 must be a whole number"),
        (None, {"hidden": [8, "x"]}, "hidden=x must be a whole number"),
        (None, {"dropout": 1}, "below 1"),
        (None, {"embedding_rate": 0}, "above 0"),
        (None, {"positive": "spma"}, "Did you mean spam"),
        ("glove", {"fine_tune": "yes"}, "true or false"),
        ("glove", {"embedding_rate": 0.1}, "no effect on word vectors with fine_tune=false"),
        ("encoder", {"fine_tune": True}, "cannot be fine-tuned"),
    ],
)
def test_options_that_cannot_apply_are_refused(source, options, message, request):
    embeddings = source and str(request.getfixturevalue(source))
    with pytest.raises(UsageError, match=message):
        build(DataSpec((), 2, "string", (), ("ham", "spam")), embeddings, **options)


@pytest.mark.parametrize(
    ("spec", "message"),
    [
        (DataSpec({"a": (), "b": ()}, 2, {"a": "string", "b": "string"}), "--input_columns"),
        (DataSpec((), None, "string"), "two or more classes"),
    ],
)
def test_other_data_is_refused(spec, message):
    with pytest.raises(UsageError, match=message):
        build(spec)


@pytest.mark.parametrize(
    "preset", sorted((ROOT / "configs").glob("text_*.cfg")), ids=lambda p: p.stem
)
def test_presets_resolve(preset):
    assert Config(config=preset.stem).model == "text_classifier"


def test_the_recipe_reaches_an_f1_of_093_on_held_out_sms(shared_data):
    config = Config(model="text_classifier", dataset=shared_data / "sms" / "SMSSpamCollection")
    with open_experiment(config) as experiment:
        experiment.advance(experiment.schedule.steps)
        assert experiment.evaluate()["test"]["f1"] >= 0.93
