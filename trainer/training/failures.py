"""Tells every worker of one worker's failure between steps, so that none is left waiting."""

import itertools
import json
from collections.abc import Callable

_NOTICE = b"\0done "  # no other message is read without an error if it begins so


def of_another(
    exchange: Callable[[bytes], list[bytes]], error: BaseException | None = None
) -> str | None:
    """Ends a stretch of work. Says what failed first, if that was not this worker's `error`.

    A worker that failed cannot know which exchange the others are in, so it sends its notice until
    all do. Those that expected another message fail on reading it, and so come here later.
    """
    words = f"{type(error).__name__}: {error}"[:2000] if error else None
    for waited in itertools.count():
        messages = exchange(_NOTICE + json.dumps([waited, words]).encode())
        if all(message.startswith(_NOTICE) for message in messages):
            break
    notices = [json.loads(message.removeprefix(_NOTICE)) for message in messages]
    failed = [(rounds, worker, why) for worker, (rounds, why) in enumerate(notices) if why]
    if not failed:
        return None
    longest, worker, why = max(failed)
    return None if error and waited == longest else f"Worker {worker} failed with {why}"
