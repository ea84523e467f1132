"""`predict --prompt`: continues a text with a run's language model."""

import contextlib
import dataclasses
import sys
from typing import Any

from trainer.base.errors import UsageError
from trainer.config import values
from trainer.config.flag import flag, flags_of
from trainer.devices.startup import load_tensorflow
from trainer.run_folder.saved import CheckpointOptions, SavedRun
from trainer.serving.names import TEMPERATURE, TOKENS


def _prompt(value: Any) -> str:
    if not isinstance(value, str) or not value:
        raise ValueError("it needs some text to continue.")
    return value.replace("\r\n", "\n")


@dataclasses.dataclass(frozen=True)
class PromptOptions(CheckpointOptions):
    prompt: str | None = flag(None, _prompt, "A text for a language model to continue.")
    tokens: int = flag(TOKENS, values.integer(1, 1_000_000), "How many tokens to add to it.")
    temperature: float = flag(
        TEMPERATURE, values.number(), "What the logits are divided by. 0: the likeliest token."
    )
    top_k: int | None = flag(None, values.integer(1), "Draw among this many likeliest tokens.")
    seed: int = flag(0, values.integer(0), "The seed of those draws.")


def check(options: PromptOptions, reading: dict[str, Any]) -> None:
    """Refuses the flags of files beside a prompt, and those of sampling without one."""
    declared, sampling = flags_of(options), flags_of(PromptOptions)
    changed = [name for name, each in declared.items() if getattr(options, name) != each.default]
    if options.prompt:
        idle = [name for name in (*changed, *reading) if name not in sampling]
        reason = "with --prompt, whose text goes to standard output"
    else:
        idle = [n for n in changed if n in sampling and n not in flags_of(CheckpointOptions)]
        reason = "without --prompt"
    if idle:
        raise UsageError(f"--{idle[0]} would have no effect {reason}. Drop it.")


def run(saved: SavedRun, options: PromptOptions) -> int:
    from trainer.input import chats, documents, vocabulary

    layout = saved.description["data"]["layout"]
    formatter = (
        chats.Formatter(layout["formatter"]) if layout.get("format") == documents.FORMAT else None
    )
    if not formatter and not vocabulary.is_corpus(layout):
        raise UsageError(
            f"--prompt is for a language model, and {saved.path} was not trained on a corpus. Name "
            "the examples to predict for with --dataset."
        )
    known, text = (
        formatter.tokenizer if formatter else vocabulary.saved_in(layout),
        options.prompt or "",
    )
    is_chat = layout.get("are_chats", False)
    prompt = (
        formatter.of_prompt(text, is_chat) if formatter else known.encode(text, "--prompt").tolist()
    )
    if not prompt:
        raise UsageError("The run's tokenizer finds no token in --prompt. Give it a word or more.")
    # Standard output is for the text alone, whatever the model's code prints.
    with contextlib.redirect_stdout(sys.stderr):
        load_tensorflow(verbose=saved.config.log_device_placement)
        from trainer.assembly.trained import open_trained
        from trainer.serving.sampling import Sampler

        with open_trained(saved) as trained:
            tokens = Sampler(trained, options.seed, len(known.tokens)).continued(
                prompt,
                options.tokens,
                options.temperature,
                options.top_k,
                formatter.end if formatter else None,
            )
    print(known.decode(tokens[len(prompt) :] if is_chat else tokens))
    return 0
