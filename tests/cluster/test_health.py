"""What is said of an error, with the pings played by the test."""

import pytest
import tensorflow as tf

from trainer.base import internals
from trainer.base.errors import RunError
from trainer.cluster.discovery import Cluster
from trainer.cluster.health import Health

CUDNN = "DNN library initialization failed"


def health(monkeypatch, unanswered):
    """Of a chief whose peer leaves this many pings unanswered, and the list of those sent."""
    pings = []

    def ping(task, seconds):
        pings.append(task)
        if len(pings) <= unanswered:
            raise tf.errors.UnavailableError(None, None, "no connection")

    monkeypatch.setattr(internals, "check_peer", ping)
    return Health(Cluster(("127.0.0.1:1", "127.0.0.1:2"), 0), 300, lambda: 0), pings


def test_a_late_peer_is_waited_for(monkeypatch):
    chief, pings = health(monkeypatch, unanswered=2)
    chief.wait_for_peers()
    assert len(pings) == 3


@pytest.mark.parametrize("kind", [tf.errors.FailedPreconditionError, tf.errors.UnavailableError])
def test_an_error_is_left_alone_while_all_peers_answer(monkeypatch, kind):
    error = kind(None, None, f"Collective ops is aborted by: {CUDNN}")
    with pytest.raises(kind) as raised, health(monkeypatch, unanswered=0)[0].watching():
        raise error
    assert raised.value is error and not hasattr(error, "__notes__")


def test_an_unrelated_error_survives_the_loss_of_a_peer(monkeypatch):
    chief, _ = health(monkeypatch, unanswered=99)
    with pytest.raises(tf.errors.FailedPreconditionError, match=CUDNN) as raised, chief.watching():
        raise tf.errors.FailedPreconditionError(None, None, CUDNN)
    assert "no answer from worker 1" in raised.value.__notes__[0]


def test_a_lost_peer_is_named_with_the_cause_and_without_the_op_s_stack(monkeypatch):
    chief, _ = health(monkeypatch, unanswered=99)
    with pytest.raises(RunError, match="(?s)no answer from worker 1.*Socket closed") as raised:  # noqa: SIM117
        with chief.watching():
            raise tf.errors.UnavailableError(None, None, 'At:\n  File "a.py"\nSocket closed')
    assert "a.py" not in str(raised.value)
