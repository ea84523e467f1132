"""Joining a profile to the placed graphs, with events made by hand."""

from types import SimpleNamespace

from trainer.timeline import spans
from trainer.timeline.placed import Placed
from trainer.timeline.profile import Event, Profile
from trainer.timeline.programs import Programs


def test_a_call_that_has_yet_to_start_its_program_is_not_given_that_of_a_lost_call():
    def instruction(program, start, line):
        stats = {"hlo_op": "dot.1", "hlo_module": "step", "program_id": program}
        return Event("dot.1", start, start + 1, line, stats)

    calls = [f"loop/tower_{tower}/PartitionedCall" for tower in (0, 1)]
    nodes = [
        SimpleNamespace(name=name, op="PartitionedCall", device=f"/device:CPU:{tower}")
        for tower, name in enumerate(calls)
    ]
    placed = Placed([SimpleNamespace(partition_graphs=[SimpleNamespace(node=nodes)])], "CPU:0")
    profile = Profile(
        ops=[Event(calls[0], 0, 10, 0, {}, "PartitionedCall")],
        instructions=[instruction(8, start=1, line=1), instruction(7, start=3, line=0)],
    )
    found = spans.of_step(profile, placed, Programs())
    assert [(span.start, span.device) for span in found] == [(1, "CPU:1"), (3, "CPU:0")]
