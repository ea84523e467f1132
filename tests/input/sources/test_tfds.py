import http.server
import io
import socket
import threading

import numpy as np
import pytest
from PIL import Image
from trainer.input.sources import Unavailable, tfds_download

tfds = tfds_download.library()
IMAGES = np.random.default_rng(0).integers(0, 256, (6, 5, 7, 3), np.uint8)


def png(pixels):
    out = io.BytesIO()
    Image.fromarray(pixels).save(out, "PNG")
    out.seek(0)
    return out


class TinyPets(tfds.core.GeneratorBasedBuilder):
    VERSION = tfds.core.Version("1.2.0")

    def _info(self):
        features = {
            "image": tfds.features.Image(),
            "ragged": tfds.features.Image(),
            "about": {"note": tfds.features.Text(), "row": np.int32},
            "vector": tfds.features.Tensor(shape=(2,), dtype=np.float32),
            "label": tfds.features.ClassLabel(names=["cat", "dog"]),
        }
        return tfds.core.DatasetInfo(
            builder=self,
            features=tfds.features.FeaturesDict(features),
            supervised_keys=("image", "label"),
            disable_shuffling=True,
        )

    def _split_generators(self, dl_manager):
        return {name: self._generate_examples(name) for name in ("train", "validation", "test")}

    def _generate_examples(self, split):
        for row, image in enumerate(IMAGES):
            example = {"image": png(image), "ragged": png(image[:, row:]), "vector": [row, 0.5]}
            example["about"] = {"note": f"é{row}", "row": row}
            yield row, {**example, "label": -1 if split == "test" else row % 2}


@pytest.fixture(scope="module")
def prepared(tmp_path_factory):
    top = tmp_path_factory.mktemp("prepared")
    tfds_download.prepare("tiny_pets", str(top))
    return top


@pytest.fixture
def online(monkeypatch):
    """Allows downloads, with tiny_pets at a port of this machine and prepared in this process."""

    def point_at(port):
        monkeypatch.delenv("TRAINER_OFFLINE")
        monkeypatch.setenv("no_proxy", "127.0.0.1")
        monkeypatch.setattr(tfds_download, "HOMES", {"tiny_pets": f"http://127.0.0.1:{port}/"})
        monkeypatch.setattr(
            tfds_download, "_prepare_apart", lambda name, top: tfds_download.prepare(name, str(top))
        )

    return point_at


def test_a_prepared_set_by_name_and_by_folder(prepared, load, every):
    for dataset in (
        load("tiny_pets", data_dir=str(prepared)),
        load("tiny_pets:1.*.*", data_dir=str(prepared)),
        load(prepared / "tiny_pets" / "1.2.0"),
    ):
        inputs, labels = every(dataset.validation)
        assert np.array_equal(inputs, IMAGES) and labels.tolist() == [0, 1] * 3
        assert dataset.class_names == ("cat", "dog") and dataset.test is None


def test_other_features_can_be_named(prepared, load, every, refusal):
    folder = prepared / "tiny_pets"
    dataset = load(folder, input_columns=("about/note", "about/row"), label_column="vector")
    inputs, labels = every(dataset.train)
    assert (inputs["about/note"][4], inputs["about/row"][4], *labels[4]) == ("é4", 4, 4, 0.5)
    assert "--image_size=N" in refusal(folder, input_columns=("ragged",))
    resized = load(folder, input_columns=("ragged",), image_size=2)
    assert every(resized.train).inputs.shape == (6, 2, 2, 3)
    assert "does not apply" in refusal(folder, input_columns=("vector",), image_size=2)


def test_images_that_are_cropped_at_random_keep_their_size(prepared, load):
    train = load(prepared, image_size=2, augment=("crop",)).train
    corners = train.columns.inputs.cropped(np.arange(6), [lambda *_: (5, 3, 7, 5)] * 6)
    assert np.array_equal(corners, IMAGES[:, 3:, 5:])


def test_array_records(tmp_path, load, every):
    config = tfds.download.DownloadConfig(try_download_gcs=False)
    builder = TinyPets(data_dir=tmp_path, file_format="array_record")
    builder.download_and_prepare(download_config=config)
    assert np.array_equal(every(load(tmp_path).train).inputs, IMAGES)


def test_the_second_start_does_not_need_the_library(prepared, load, monkeypatch):
    load(prepared)
    monkeypatch.setattr(tfds_download, "library", None)
    assert len(load(prepared).train) == 6


def test_an_unknown_name_is_a_mistake_and_a_known_one_is_unavailable(load, refusal):
    assert "Did you mean cifar10?" in refusal("cifar_10")
    with pytest.raises(Unavailable, match="TRAINER_OFFLINE"):
        load("kmnist")


@pytest.mark.parametrize("status", [200, 403, 503])
def test_the_library_tries_whatever_the_host_answers(status, online, load):
    class Answer(http.server.BaseHTTPRequestHandler):
        def do_HEAD(self):
            self.send_response(status)
            self.end_headers()

    with http.server.HTTPServer(("127.0.0.1", 0), Answer) as server:
        threading.Thread(target=server.handle_request, daemon=True).start()
        online(server.server_port)
        assert len(load("tiny_pets").train) == 6


def test_a_slow_host_is_tried_and_one_that_refuses_is_given_up(online, load, monkeypatch):
    with socket.socket() as host:
        host.bind(("127.0.0.1", 0))
        online(host.getsockname()[1])
        with pytest.raises(Unavailable, match="cannot be reached"):
            load("tiny_pets")
        monkeypatch.setattr(tfds_download, "PATIENCE_SECONDS", 0.05)
        host.listen()
        assert len(load("tiny_pets").train) == 6


def test_what_is_assumed_of_the_library_still_holds():
    assert "_is_gcs_disabled" in tfds.core.utils.gcs_utils.gcs_dataset_info_path.__code__.co_names
    for name, url in tfds_download.HOMES.items():
        assert url in tfds.builder_cls(name).url_infos


class TinyScenes(tfds.core.GeneratorBasedBuilder):
    VERSION = tfds.core.Version("1.0.0")
    MASK = np.random.default_rng(0).choice(np.uint8([0, 7, 200]), (5, 7, 1))

    def _info(self):
        features = {
            "image": tfds.features.Image(),
            "plain": tfds.features.Image(shape=(None, None, 1)),
            "marked": tfds.features.Image(shape=(None, None, 1), use_colormap=True),
        }
        return tfds.core.DatasetInfo(builder=self, features=tfds.features.FeaturesDict(features))

    def _split_generators(self, dl_manager):
        return {"train": self._generate_examples()}

    def _generate_examples(self):
        yield 0, {"image": IMAGES[0], "plain": self.MASK, "marked": self.MASK}


@pytest.mark.parametrize("size", [3, 16])
def test_a_resized_mask_has_only_its_own_classes(size, tmp_path, load, every):
    tfds_download.prepare("tiny_scenes", str(tmp_path))
    flags = {"input_columns": ("image", "marked"), "label_column": "plain", "image_size": size}
    inputs, labels = every(load(tmp_path / "tiny_scenes", **flags).train)
    rows = ((np.arange(size) + 0.5) * 5 / size).astype(int)
    for mask in (inputs["marked"], labels):
        assert np.array_equal(mask[0], TinyScenes.MASK[rows][:, rows + 1])
