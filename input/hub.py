"""The files of a model on the Hugging Face Hub or in a folder. None of them is ever run."""

import contextlib
import json
import os
from pathlib import Path
from typing import Any

from trainer.base.errors import UsageError

PREFIX = "hf:"


def offline() -> bool:
    return os.environ.get("TRAINER_OFFLINE", "") not in ("", "0")


def needs_extra(subject: object) -> UsageError:
    return UsageError(f"{subject} needs more packages: `pip install 'tf-towers[hf]'`.")


def pinned(model: str, earlier: str | None) -> str:
    """`hf:NAME@COMMIT`, or a folder as it is. A run keeps to the commit that it had `earlier`."""
    if _folder(model):
        return model
    if earlier and model == earlier.partition("@")[0]:
        return earlier
    return f"{model.partition('@')[0]}@{file(model, 'config.json').parent.name}"


def file(model: str, name: str) -> Path:
    if not (found := optional(model, name)):
        raise UsageError(
            f"{model} has no {name}. Check its name, and that it has config.json, tokenizer.json "
            "and safetensors weights; `transformers` writes those with save_pretrained."
        )
    return found


def settings(model: str, name: str) -> dict[str, Any]:
    """A JSON file's, or none if the model lacks it."""
    path = optional(model, name)
    try:
        return json.loads(path.read_bytes()) if path else {}
    except ValueError as error:
        raise UsageError(f"{path} is damaged ({error}). Download it again.") from None


def optional(model: str, name: str) -> Path | None:
    """`model` is `hf:FOLDER` or `hf:NAME[@REVISION]`. A copy that is here needs no network."""
    if Path(name).is_absolute() or ".." in Path(name).parts:
        raise UsageError(f"{model} names the file {name}, which is not its own. Use another model.")
    if folder := _folder(model):
        return folder / name if (folder / name).is_file() else None
    try:
        import huggingface_hub as hub
    except ImportError:
        raise needs_extra(model) from None
    repository, _, revision = model.removeprefix(PREFIX).partition("@")
    with contextlib.suppress(ValueError):  # a name that is not valid, which the download tells
        if known := hub.try_to_load_from_cache(repository, name, revision=revision or None):
            return Path(known) if isinstance(known, str) else None
    wanted = f"the revision {revision} of {repository}" if revision else repository
    if offline():
        raise UsageError(
            f"{name} of {wanted} has not been downloaded, and TRAINER_OFFLINE is set. Unset it, or "
            "give the model's folder."
        )
    try:
        return Path(hub.hf_hub_download(repository, name, revision=revision or None))
    except Exception as error:  # the HTTP client's errors come through as they are
        # A mirror of the Hub may answer 404 and not say what it lacks.
        why = error.__cause__
        is_404 = type(why) is hub.errors.HfHubHTTPError and why.response.status_code == 404
        if is_404 or isinstance(error, hub.errors.RemoteEntryNotFoundError):
            return None
        raise UsageError(
            f"{name} of {wanted} could not be downloaded ({type(error).__name__}). Check the name "
            "and the network, set HF_TOKEN for a gated model, or give a folder with those files."
        ) from None


def _folder(model: str) -> Path | None:
    place = Path(model.removeprefix(PREFIX))
    if place.is_absolute() and not place.is_dir():
        raise UsageError(f"The model's folder {place} is gone. Name where it is now, with --model.")
    return place if place.is_absolute() else None
