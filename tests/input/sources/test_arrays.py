import gzip
import pickle
import struct
import tarfile
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import psutil
import pytest
from trainer.input.sources import Request, Unavailable, layout, open_inputs

X = np.random.default_rng(0).normal(size=(12, 3)) * 1000
Y = np.arange(12) % 3
IMAGES = np.random.default_rng(1).integers(0, 256, (12, 32, 32, 3), np.uint8)


@pytest.fixture
def npz(tmp_path):
    def save(**arrays):
        np.savez(tmp_path / "data.npz", **arrays)
        return tmp_path / "data.npz"

    return save


def idx(array):
    return struct.pack(f">HBB{array.ndim}I", 0, 8, array.ndim, *array.shape) + array.tobytes()


def write_mnist(folder, labels=Y):
    for split in ("train", "t10k"):
        (folder / f"{split}-images-idx3-ubyte.gz").write_bytes(gzip.compress(idx(IMAGES[..., 0])))
        (folder / f"{split}-labels.idx1-ubyte").write_bytes(idx(np.resize(labels, 12).astype("u1")))


def write_cifar(folder):
    folder.mkdir()
    records = np.c_[Y.astype("u1"), IMAGES.transpose(0, 3, 1, 2).reshape(12, -1)]
    names = [*(f"data_batch_{number}" for number in range(1, 6)), "test_batch"]
    for name, rows in zip(names, np.split(records, 6), strict=True):
        rows.tofile(folder / f"{name}.bin")
    return folder


@pytest.mark.parametrize("save", [np.savez, np.savez_compressed])
@pytest.mark.parametrize("x", [X, X.astype("f4"), X.astype(">f8"), np.asfortranarray(X)])
def test_float_features_are_unchanged(save, x, tmp_path, load):
    save(tmp_path / "a.npz", x_train=x, y_train=Y, x_test=x[:4], y_test=Y[:4])
    dataset, rows = load(tmp_path / "a.npz"), np.array([7, 8, 9, 0, 0, 11])
    inputs, labels = dataset.train.take(rows)
    assert inputs.dtype == x.dtype.newbyteorder("=") and np.array_equal(inputs, x[rows])
    assert np.array_equal(labels, Y[rows]) and len(dataset.test) == 4


@pytest.mark.parametrize(
    "y",
    [Y[:, None], Y.astype("u1"), Y * 1.0, np.eye(3)[Y], np.array(["a2", "a10", "b"])[Y], Y - 1],
    ids=["column", "bytes", "floats", "one-hot", "words", "signs"],
)
def test_forms_of_class_labels(y, npz, load, every):
    dataset = load(npz(X_train=X, Y_train=y))
    labels = every(dataset.train).labels
    assert labels.dtype == np.int64 and np.array_equal(labels, Y) and len(dataset.class_names) == 3
    assert dataset.test is None


def test_regression_text_and_dict_inputs(npz, load, every):
    texts = np.array([f"é{row}" for row in range(12)])
    dataset = load(npz(a=X, b=texts, y=X[:, :2]), input_columns=("a", "b"))
    inputs, labels = every(dataset.train)
    assert inputs["b"].dtype == object and inputs["b"].tolist() == texts.tolist()
    assert np.array_equal(labels, X[:, :2]) and not dataset.class_names


def test_images_get_their_channels_last(npz, load, every):
    planar = load(npz(images=IMAGES.transpose(0, 3, 1, 2), labels=Y))
    assert np.array_equal(every(planar.train).inputs, IMAGES)
    grey = load(npz(images=IMAGES[..., 0], labels=Y), label_column="none")
    assert np.array_equal(every(grey.train).inputs, IMAGES[..., :1])
    assert grey.train.all_labels() is None


@pytest.mark.parametrize(
    ("arrays", "message"),
    [
        ({"x_train": np.where(X[5, 2] == X, np.nan, X), "y_train": Y}, "x_train[5, 2] is nan"),
        ({"x_train": X, "y_train": Y[:5]}, "y_train has 5 rows"),
        ({"x_train": X, "y_train": np.r_[Y[:-1], -7]}, "y_train[11]: the label -7 is out of"),
        ({"x_train": X, "y_train": Y, "x_test": X, "y_test": Y + 1}, "y_test[2]: the label 3"),
        ({"x_train": X, "y_train": Y, "x_test": X[:, :2], "y_test": Y}, "shape (2,)"),
        ({"x_train": X, "y_train": Y, "x_test": X}, "no y for the test set"),
        ({"x_train": X[:0], "y_train": Y[:0]}, "is empty"),
        ({"x_train": X.astype(object), "y_train": Y}, "never loaded"),
        ({"first": X, "second": Y}, "--input_columns"),
    ],
)
def test_flaws_are_named(arrays, message, npz, refusal):
    told = refusal(npz(**arrays))
    assert message in told and "data.npz" in told


def test_flags_that_would_be_ignored_are_refused(npz, refusal):
    path = npz(x=X, y=Y)
    assert "--image_size=8 does not apply" in refusal(path, image_size=8)
    assert "Did you mean labels?" in refusal(path, dataset_args={"label": "classes"})
    assert "--data_dir" in refusal(path, data_dir=str(path.parent))
    assert "--data_dir" in refusal("fashion_sample", data_dir=".")
    assert "--input_columns=a" in refusal("cifar10", input_columns=("a",))


def test_files_that_are_not_data(npz, tmp_path, refusal):
    path = npz(x=X, y=Y)
    assert "Did you mean data.npz?" in refusal(tmp_path / "date.npz")
    path.write_bytes(path.read_bytes()[:300])
    assert "cut short" in refusal(path)
    path.write_bytes(pickle.dumps(X))
    assert "pickles are never loaded" in refusal(path)


def test_npy_files(tmp_path, load, every, refusal):
    for name, array in {"x_train": X, "y_train": Y, "x_test": X[:3], "y_test": Y[:3]}.items():
        np.save(tmp_path / name, array)
    assert len(load(tmp_path).test) == 3
    one = load("x_train.npy", data_dir=str(tmp_path))
    assert np.array_equal(every(one.train).labels, Y) and one.test is None
    np.save(tmp_path / "new.npy", X[:2].astype("f4"))
    new = open_inputs(Request(str(tmp_path / "new.npy")), layout(one))
    assert every(new).inputs.dtype == np.float64 and new.names() == ["1", "2"]
    (tmp_path / "x_test.npy").write_bytes((tmp_path / "x_test.npy").read_bytes()[:-8])
    assert "x_test.npy is cut short at index 2 of 3" in refusal(tmp_path)


@pytest.mark.parametrize(
    "names",
    [
        "trainX trainY testX testY",
        "Xtrain ytrain Xtest ytest",
        "trainingData trainingLabels testData testLabels",
    ],
)
def test_a_split_joined_to_its_role(names, npz, tmp_path, load, every):
    arrays = dict(zip(names.split(), (X, Y, X[1:4], Y[1:4]), strict=True))
    (folder := tmp_path / "files").mkdir()
    for name, array in arrays.items():
        np.save(folder / name, array)
    train, label, test, _ = names.split()
    one = {"dataset": folder / f"{train}.npy", "test_dataset": str(folder / f"{test}.npy")}
    for dataset in (
        load(npz(**arrays)),
        load(folder),
        load(**one),
        load(**one, label_column=label),
    ):
        assert np.array_equal(every(dataset.train).inputs, X)
        assert np.array_equal(every(dataset.test).inputs, X[1:4])
        assert np.array_equal(every(dataset.test).labels, Y[1:4])


def test_joined_names_stay_whole_where_that_was_already_read(npz, load):
    assert load(npz(x=X, y=Y, xval=X[:2], yval=Y[:2])).validation is None
    path = npz(trainX=X, trainY=Y, testX=X[:2])
    named = load(path, input_columns=("trainX",), label_column="trainY")
    assert named.test is None and len(open_inputs(Request(str(path)), layout(named))) == 12


def test_idx_by_name_folder_and_file(tmp_path, load, every):
    write_mnist(tmp_path)
    for dataset in (
        load("mnist", data_dir=str(tmp_path)),
        load(tmp_path),
        load(tmp_path / "train-images-idx3-ubyte.gz"),
    ):
        inputs, labels = every(dataset.train)
        assert np.array_equal(inputs, IMAGES[..., :1]) and np.array_equal(labels, Y)


def test_fashion_mnist_does_not_pass_for_mnist(tmp_path, refusal):
    write_mnist(tmp_path, [9, 0, 0, 3, 0, 2, 7, 2])
    assert "holds fashion_mnist" in refusal("mnist", data_dir=str(tmp_path))


def test_cifar_as_a_folder_and_an_archive(tmp_path, load, every):
    folder = write_cifar(tmp_path / "cifar-10-batches-bin")
    (tmp_path / "packed").mkdir()
    archive = tmp_path / "packed" / "cifar-10-binary.tar.gz"
    with tarfile.open(archive, "w:gz") as tar:
        tar.add(folder, folder.name)
    named = [load("cifar10", data_dir=str(top)) for top in (tmp_path, folder, archive.parent)]
    for dataset in (*named, load(folder), load(archive)):
        assert np.array_equal(every(dataset.train).inputs, IMAGES[:10])
        assert np.array_equal(every(dataset.test).labels, Y[10:])
    assert named[0].class_names[0] == "airplane"


def test_cifar_100_has_two_labels(tmp_path, load):
    np.c_[Y, Y + 90, IMAGES.reshape(12, -1)].astype("u1").tofile(tmp_path / "train.bin")
    assert np.array_equal(load(tmp_path).train.all_labels(), Y + 90)
    assert np.array_equal(load(tmp_path, label_column="coarse").train.all_labels(), Y)


def test_flaws_in_cifar_are_named(tmp_path, refusal):
    batch = write_cifar(tmp_path / "bin") / "data_batch_3.bin"
    content = batch.read_bytes()
    batch.write_bytes(content[:3073] + b"\x0c" + content[3074:])
    assert "data_batch_3.bin, record 2: the label 12" in refusal(batch.parent)
    batch.write_bytes(content[:-1])
    assert "data_batch_3.bin is cut short in record 2" in refusal(batch.parent)
    batch.unlink()
    assert "lacks data_batch_3.bin" in refusal("cifar10", data_dir=str(batch.parent))


@pytest.mark.parametrize("name", ["cifar10", "mnist", "fashion_mnist"])
def test_a_public_set_that_is_absent_is_unavailable(name, tmp_path, load):
    for data_dir in (None, str(tmp_path), str(tmp_path / "nowhere")):
        with pytest.raises(Unavailable, match="--data_dir"):
            load(name, data_dir=data_dir)


def test_threads_get_their_own_rows(npz, load):
    split = load(npz(x=IMAGES, y=Y)).train
    draws = np.random.default_rng(0).integers(0, 12, (100, 16))
    with ThreadPoolExecutor(4) as pool:
        taken = [examples.inputs for examples in pool.map(split.take, draws)]
    assert np.array_equal(taken, IMAGES[draws])


def test_reading_leaves_the_data_out_of_memory(tmp_path, load):
    np.lib.format.open_memmap(tmp_path / "x.npy", "w+", np.uint8, (10_000, 10_000))
    split, before = load(tmp_path / "x.npy").train, psutil.Process().memory_info().rss
    assert sum(chunk.inputs.nbytes for chunk in split.chunks(100)) == 100_000_000
    assert psutil.Process().memory_info().rss - before < 25_000_000
