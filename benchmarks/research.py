"""Measures what the GAN and the SimCLR encoder of examples/ have learned, beside baselines.

    python -m benchmarks.research gan RUN --classifier RUN [--data_dir DIR]
    python -m benchmarks.research simclr RUN [--data_dir DIR]

The GAN's score is the Fréchet distance from the test images, in the last hidden layer of a
classifier such as examples/distillation.py:convnet. The encoder's is the test accuracy of a
logistic regression on its standardised features.
"""

import argparse
from collections.abc import Iterator
from typing import Any

import numpy as np
from sklearn.linear_model import LogisticRegression
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
from trainer.input.sources import Request, open_dataset

import trainer
from trainer.devices.startup import load_tensorflow

Labelled = tuple[np.ndarray, np.ndarray]


def frechet_distance(left: np.ndarray, right: np.ndarray) -> float:
    """The squared 2-Wasserstein distance between the Gaussians that fit two sets of rows."""
    first, second = np.cov(left.T), np.cov(right.T)
    overlap = np.sqrt(np.linalg.eigvals(first @ second).real.clip(0)).sum()
    shift = np.sum((left.mean(0) - right.mean(0)) ** 2)
    return float(shift + np.trace(first + second) - 2 * overlap)


def gan(model: Any, classifier: Any, train: Labelled, test: Labelled) -> Iterator[str]:
    random, count = np.random.default_rng(0), len(test[0])
    generator = model.get_layer("generator")
    codes = random.normal(size=(count, generator.input_shape[1]))
    pixels = train[0].reshape(len(train[0]), -1)
    gaussian = random.multivariate_normal(pixels.mean(0), np.cov(pixels.T), count)
    candidates = {
        "the untrained generator": _outputs([_untrained(generator)], codes),
        "a Gaussian fitted to the pixels": gaussian.clip(0, 1).reshape(test[0].shape),
        "the trained generator": _outputs([generator], codes),
        "training images": train[0][:count],
    }
    *body, last = classifier.layers
    wanted = _outputs(body, test[0])
    for name, images in candidates.items():
        features = _outputs(body, images)
        shares = np.bincount(_outputs([last], features).argmax(1), minlength=last.units) / count
        yield (
            f"{name}: distance {frechet_distance(features, wanted):.2f}; "
            f"each class has {shares.min():.1%} to {shares.max():.1%} of the images"
        )


def simclr(model: Any, train: Labelled, test: Labelled) -> Iterator[str]:
    encoder = model.get_layer("encoder")
    candidates = {
        "the pixels": [],
        "the untrained encoder": [_untrained(encoder)],
        "the trained encoder": [encoder],
    }
    for name, layers in candidates.items():
        known, unseen = (_outputs(layers, x).reshape(len(x), -1) for x, _ in (train, test))
        for labels in (len(known) // 100, len(known)):
            probe = make_pipeline(StandardScaler(), LogisticRegression(C=0.03, max_iter=1000))
            accuracy = probe.fit(known[:labels], train[1][:labels]).score(unseen, test[1])
            yield f"{name}, with {labels:,} labels: accuracy {accuracy:.4f}"


def _untrained(model: Any) -> Any:
    import keras

    keras.utils.set_random_seed(0)
    return keras.models.clone_model(model)


def _outputs(layers: list[Any], inputs: np.ndarray) -> np.ndarray:
    parts = np.array_split(inputs.astype(np.float32), -(-len(inputs) // 1000))
    for layer in layers:
        parts = [np.asarray(layer(part)) for part in parts]
    return np.concatenate(parts)


def _labelled(split: Any) -> Labelled:
    examples = split.take(np.arange(len(split)))
    return examples.inputs / np.float32(255), examples.labels


def main(argv: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("example", choices=["gan", "simclr"])
    parser.add_argument("run")
    parser.add_argument("--classifier", help="the run whose features judge the GAN")
    parser.add_argument("--dataset", default="fashion_mnist")
    parser.add_argument("--data_dir")
    options = parser.parse_args(argv)
    if (options.example == "gan") != bool(options.classifier):
        parser.error("gan needs --classifier, and simclr takes none")

    load_tensorflow()
    dataset = open_dataset(Request(options.dataset, data_dir=options.data_dir))
    model, splits = trainer.load(options.run), map(_labelled, (dataset.train, dataset.test))
    classifier = options.classifier and trainer.load(options.classifier)
    for line in gan(model, classifier, *splits) if classifier else simclr(model, *splits):
        print(line, flush=True)


if __name__ == "__main__":
    main()
