"""Turns texts and conversations into a pretrained model's tokens, and says which are learned."""

import functools
import json
import os
from collections.abc import Mapping, Sequence
from typing import Any, NoReturn

import jinja2
import numpy as np
from jinja2.sandbox import ImmutableSandboxedEnvironment

from trainer.base.errors import UsageError

from . import hub
from .vocabulary import Tokenizer

Messages = Sequence[Mapping[str, Any]]
_ANSWERS = "assistant"


def settings_of(model: str) -> dict[str, Any]:
    """What a `Formatter` is made of. It is JSON, for a data set's layout."""
    config = hub.settings(model, "special_tokens_map.json") | hub.settings(
        model, "tokenizer_config.json"
    )
    tokenizer = Tokenizer(hub.file(model, "tokenizer.json"))
    special = {
        key: value["content"] if isinstance(value, dict) else value
        for key, value in config.items()
        if key.endswith("_token") and isinstance(value, dict | str)
    }
    if "eos_token" not in special:
        last = np.ravel(hub.settings(model, "config.json").get("eos_token_id", []))[:1]
        special |= {"eos_token": tokenizer.tokens[last[0]]} if len(last) else {}
    template = config.get("chat_template")
    if own := hub.optional(model, "chat_template.jinja"):
        template = own.read_text("utf-8")
    elif isinstance(template, list):
        template = {each["name"]: each["template"] for each in template}.get("default")
    return {"tokenizer": tokenizer.definition, "special": special, "template": template}


class Formatter:
    def __init__(self, settings: Mapping[str, Any]) -> None:
        self.tokenizer, self._special = Tokenizer(settings["tokenizer"]), settings["special"]
        self._source = settings["template"]
        if "eos_token" not in self._special:
            raise UsageError("The model names no token that ends a text. Give it an `eos_token`.")
        self.end = self.tokenizer.tokens.index(self._special["eos_token"])

    @property
    def has_template(self) -> bool:
        return bool(self._source)

    def of_texts(self, texts: list[str]) -> list[tuple[np.ndarray, np.ndarray]]:
        """Each text's tokens, with any that the tokenizer puts first and one that ends it."""
        every = (self._ended(ids) for ids in self.tokenizer.encode_each(texts, with_special=True))
        return [(ids, np.ones(len(ids), bool)) for ids in every]

    def of_chat(self, messages: Messages) -> tuple[np.ndarray, np.ndarray]:
        """A conversation's tokens, and whether each is of an answer."""
        turns = [n for n, message in enumerate(messages) if message["role"] == _ANSWERS and n]
        if not turns:
            raise ValueError(f"no message after the first has the role {_ANSWERS!r}")
        whole = self._text(messages[: turns[-1] + 1], False)
        parts = [self._text(messages[: n + own], not own) for n in turns for own in (0, 1)]
        if not all(map(whole.startswith, parts)):
            raise ValueError(
                "the chat template writes earlier turns anew, so the answers cannot be told apart"
            )
        ids, *starts = self.tokenizer.encode_each([whole, *parts], with_special=not self._source)
        ids = ids if self._source else self._ended(ids)
        edges = [len(os.path.commonprefix([ids.tolist(), own.tolist()])) for own in starts]  # noqa: RUF071
        is_learned = np.zeros(len(ids), bool)
        for start, stop in zip(edges[::2], [*edges[1:-1:2], len(ids)], strict=True):
            is_learned[start:stop] = True
        return ids, is_learned

    def of_prompt(self, prompt: str, is_chat: bool) -> list[int]:
        """The tokens that an answer is to follow."""
        text = self._text([{"role": "user", "content": prompt}], True) if is_chat else prompt
        return self.tokenizer.encode_each([text], not (is_chat and self._source))[0].tolist()

    def _ended(self, ids: np.ndarray) -> np.ndarray:
        return ids if len(ids) and ids[-1] == self.end else np.append(ids, ids.dtype.type(self.end))

    def _text(self, messages: Messages, awaits_answer: bool) -> str:
        """With no template, the messages follow one another as they are."""
        if not self._source:
            return "".join(message["content"] for message in messages)
        try:
            return self._template.render(
                messages=messages, add_generation_prompt=awaits_answer, **self._special
            )
        except (jinja2.TemplateError, TypeError) as error:
            raise ValueError(f"the chat template fails on it ({error})") from None

    @functools.cached_property
    def _template(self) -> jinja2.Template:
        """It has no `strftime_now`, so that the same data gives the same tokens on any day."""

        def refuse(message: str) -> NoReturn:
            raise jinja2.TemplateError(message)

        sandbox = ImmutableSandboxedEnvironment(
            trim_blocks=True, lstrip_blocks=True, extensions=["jinja2.ext.loopcontrols"]
        )
        sandbox.filters["tojson"] = functools.partial(json.dumps, ensure_ascii=False)
        return sandbox.from_string(self._source, {"raise_exception": refuse})
