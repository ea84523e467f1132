"""A frozen sentence-transformers model of the BERT family, run by TensorFlow without PyTorch.

It needs model.safetensors, tokenizer.json, and mean or CLS pooling. Texts are cut at the model's
`max_seq_length`, and no prompt is put before them.
"""

import contextlib
import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
import tensorflow as tf

from trainer import UsageError

from ...input import hub
from . import encodings, sources
from .bert import Bert
from .classifier import Head, OnFrozenVectors

_BATCH_TOKENS = 2048
_OTHER = "Use another, such as hf:sentence-transformers/all-MiniLM-L6-v2."
_POOLINGS = {"mean": "mean", "mean_tokens": "mean", "cls": "cls", "cls_token": "cls"}


class SentenceEncoder(OnFrozenVectors):
    export_refusal = (
        "a Hugging Face encoder's tokenizer is not made of TensorFlow ops, so no export can take "
        "raw text. Use `predict`, or train on word vectors, a SavedModel or learned embeddings."
    )

    def __init__(self, head: Head, model: Path | str) -> None:
        self._encoder = Encoder(model)
        super().__init__(head, self._encoder.dim, self._encoder.checksum)

    def encode(self, texts: tf.Tensor) -> tf.Tensor:
        encoder = self._encoder
        listed = texts.numpy().tolist()
        return tf.constant(encodings.cached(encoder.checksum, listed, encoder.dim, encoder.embed))


class Encoder:
    """`model` is a folder, or NAME[@REVISION] on the Hugging Face Hub."""

    def __init__(self, model: Path | str) -> None:
        self._model, self._files = model, list[Path]()
        try:
            import safetensors.numpy
            import tokenizers
        except ImportError:
            raise hub.needs_extra(model) from None
        with self._reading():
            settings, config = self._describe()
            tokenizer = tokenizers.Tokenizer.from_file(self._file("tokenizer.json"))
            longest = config["max_position_embeddings"]
            longest = min(settings.get("max_seq_length") or longest, longest)
            tokenizer.truncation, tokenizer.padding = tokenizers.Truncation(longest), None
            self._tokenizer, self._lower = tokenizer.compile(), settings.get("do_lower_case")
            self._bert = Bert(config, safetensors.numpy.load_file(self._file("model.safetensors")))
        self.dim, self.checksum = self._bert.dim, sources.checksum(self._files)

    def embed(self, texts: list[bytes]) -> np.ndarray:
        decoded = [text.decode(errors="replace").strip() for text in texts]
        decoded = [text.lower() for text in decoded] if self._lower else decoded
        tokens = [encoding.ids for encoding in self._tokenizer.encode_batch(decoded)]
        vectors = np.empty((len(texts), self.dim), np.float32)
        waiting = sorted(range(len(texts)), key=lambda row: -len(tokens[row]))
        while waiting:
            length = len(tokens[waiting[0]])
            count = max(_BATCH_TOKENS // length, 1)
            rows, waiting = waiting[:count], waiting[count:]
            mask = np.arange(length) < np.array([[len(tokens[row])] for row in rows])
            ids = np.zeros(mask.shape, np.int32)
            ids[mask] = np.concatenate([tokens[row] for row in rows])
            states = self._bert.states(tf.constant(ids), tf.constant(mask.astype(np.int32))).numpy()
            by_mean = self._pooling == "mean"
            vectors[rows] = states.mean(1, where=mask[..., None]) if by_mean else states[:, 0]
        if self._normalized:
            vectors /= np.maximum(np.linalg.norm(vectors, axis=1, keepdims=True), 1e-12)
        return vectors

    def _describe(self) -> tuple[dict[str, Any], dict[str, Any]]:
        """Refuses a model that this code would compute wrongly, before its weights are fetched."""
        modules = self._json("modules.json")
        kinds = [module["type"].rpartition(".")[2] for module in modules]
        if kinds[:2] != ["Transformer", "Pooling"] or kinds[2:] not in ([], ["Normalize"]):
            raise self._unsupported(f"the modules {', '.join(kinds)}")
        config = self._json("config.json")
        usual = {"model_type": "bert", "hidden_act": "gelu", "position_embedding_type": "absolute"}
        for key, value in usual.items():
            if config.get(key, value) != value:
                raise self._unsupported(f"{key} {config[key]}, not {value}")
        pooling = self._json(f"{modules[1]['path']}/config.json")
        modes = [
            value if key == "pooling_mode" else key.removeprefix("pooling_mode_")
            for key, value in pooling.items()
            if key.startswith("pooling_mode") and value
        ]
        if len(modes) != 1 or str(modes[0]) not in _POOLINGS:
            raise self._unsupported(f"the pooling {modes}, not mean or cls")
        self._pooling, self._normalized = _POOLINGS[modes[0]], "Normalize" in kinds
        return self._json("sentence_bert_config.json"), config

    def _json(self, name: str) -> Any:
        return json.loads(self._file(name).read_bytes())

    def _file(self, name: str) -> Path:
        place = self._model.absolute() if isinstance(self._model, Path) else self._model
        if not (path := hub.optional(f"{hub.PREFIX}{place}", name)):
            raise UsageError(
                f"{self._model} has no {name}. Give a sentence-transformers model with safetensors "
                "weights."
            )
        self._files.append(path)
        return path

    @contextlib.contextmanager
    def _reading(self) -> Iterator[None]:
        try:
            yield
        except UsageError:
            raise
        except Exception as error:  # tokenizers and safetensors raise plain Exceptions
            where = self._files[-1] if self._files else self._model
            raise UsageError(
                f"{self._model} cannot be read, at or before {where} ({type(error).__name__}: "
                f"{error}). Download it again, or use another model."
            ) from None

    def _unsupported(self, what: str) -> UsageError:
        return UsageError(f"{self._model} has {what}, which cannot be run here. {_OTHER}")
