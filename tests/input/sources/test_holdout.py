import numpy as np
import pytest


@pytest.fixture
def numbered(tmp_path):
    """Saves a data set whose input is the number of its row."""

    def save(labels):
        np.savez(tmp_path / "a.npz", x=np.arange(len(labels)), y=labels)
        return tmp_path / "a.npz"

    return save


@pytest.mark.parametrize("seed", range(10))
def test_hold_outs_partition_the_rows_and_keep_each_class_share(seed, numbered, load, every):
    draw = np.random.default_rng(seed)
    labels = draw.choice(4, draw.integers(100, 400), p=[0.6, 0.25, 0.1, 0.05])
    share = draw.uniform(0.05, 0.4)
    dataset = load(numbered(labels), test_split=share, validation_split=0.1, split_seed=seed)
    splits = [every(split) for split in (dataset.train, dataset.validation, dataset.test)]
    assert sorted(np.concatenate([split.inputs for split in splits])) == list(range(len(labels)))
    assert all(np.array_equal(split.labels, labels[split.inputs]) for split in splits)
    assert len(dataset.test) == round(share * len(labels))
    assert len(dataset.validation) == round(0.1 * (len(labels) - len(dataset.test)))
    exact = np.bincount(labels, minlength=4) * len(dataset.test) / len(labels)
    assert np.abs(np.bincount(dataset.test.all_labels(), minlength=4) - exact).max() < 1


def test_only_the_seed_moves_the_test_set(numbered, load, every):
    path = numbered(np.linspace(0, 1, 50))
    first, with_validation, reseeded = (
        every(load(path, test_split=0.2, **flags).test).inputs.tolist()
        for flags in ({}, {"validation_split": 0.3}, {"split_seed": 1})
    )
    assert first == with_validation != reseeded


def test_a_rare_class_stays_in_training(numbered, load):
    dataset = load(numbered(np.array(["cat"] * 9 + ["dog"])), test_split=0.8)
    assert dataset.train.all_labels().tolist() == [0, 1]


def test_a_whole_number_that_occurs_once_is_held_out_as_often_as_any(numbered, load, every):
    path = numbered(np.r_[np.zeros(60, int), np.arange(1, 41)])
    held = [every(load(path, test_split=0.2, split_seed=seed).test).inputs for seed in range(200)]
    chances = np.bincount(np.concatenate(held), minlength=100) / len(held)
    assert {len(rows) for rows in held} == {20}
    assert chances[60:].mean() == pytest.approx(0.2) and np.abs(chances - 0.2).max() < 0.11


def test_stratify_keeps_every_whole_number_in_training(numbered, load, refusal):
    path = numbered(np.r_[np.zeros(60, int), np.arange(1, 41)])
    assert len(set(load(path, test_split=0.2, stratify=True).train.all_labels())) == 41
    assert "have no class" in refusal(numbered(np.linspace(0, 1, 9)), test_split=0.2, stratify=True)


def test_the_names_of_files_choose_no_splits_if_the_user_says_so(tmp_path, load):
    for name in ("train", "test"):
        (tmp_path / f"{name}.csv").write_text("x,label\n1.5,a\n2.5,b\n")
    assert len(load(tmp_path).test) == 2
    whole = load(tmp_path, dataset_args={"splits": "none"})
    assert (len(whole.train), whole.test) == (4, None)


def test_impossible_hold_outs_are_refused(numbered, refusal):
    path = numbered(np.arange(10) % 2)
    assert "0 of 10" in refusal(path, validation_split=0.01)
    assert "below 1" in refusal(path, test_split=20)
    assert "both" in refusal(path, test_split=0.2, test_dataset=str(path))
    assert "its own test set" in refusal("fashion_sample", test_split=0.2)
