import re

import numpy as np
import pytest
from trainer.input import waits
from trainer.input.waits import InputSpeed, InputWatch, ReadClock

from trainer.base.scopes import PHASES, Origin
from trainer.timeline import breakdown, stages
from trainer.timeline.spans import Role, Span

RESIDENT = InputSpeed("resident")


def span(start, end, phase, layer=None, device="CPU:0", role=Role.WORK):
    return Span(role, device, start * 1e3, end * 1e3, "op", "Op", Origin(0, phase, layer, None))


@pytest.mark.parametrize("seed", range(20))
def test_parts_are_those_of_counting_each_millisecond(seed):
    random = np.random.default_rng(seed)
    phases, roles, devices = [*PHASES, None], list(Role), ["CPU:0", "CPU:1"]
    spans = [
        span(start, start + length, phases[phase], "a", devices[device], roles[role])
        for start, length, phase, device, role in random.integers([80, 9, 6, 2, 5], size=(30, 5))
    ]
    ticks = range(int(min(s.start for s in spans)), int(max(s.end for s in spans)), 1000)
    parts, busy = dict.fromkeys([*PHASES, "other", "idle"], 0.0), dict.fromkeys(devices, 0.0)
    for tick in ticks:
        running = [s for s in spans if s.start <= tick < s.end]
        working = [s for s in running if s.role is Role.WORK]
        counted = working or [s for s in running if s.role in (Role.WAIT, Role.COPY)]
        for each in counted:
            parts[each.origin.phase or "other"] += 1 / len(counted)
        parts["idle"] += not counted
        for device in {s.device for s in working}:
            busy[device] += 1 / len(ticks)
    summary = breakdown.summarize(spans, RESIDENT, devices, first=False)
    assert summary["step_ms"] == len(ticks)
    assert summary["parts_ms"] == pytest.approx(parts, abs=1e-5)
    assert summary["busy"] == pytest.approx(busy, abs=1e-5)


@pytest.mark.parametrize(
    ("extra", "speed", "first", "kind", "words"),
    [
        ([], RESIDENT, False, "compute", "model's arithmetic, 100% of the step"),
        (
            [span(5, 9, "backward", "l2")],
            RESIDENT,
            False,
            "layer",
            "layer l2: its forward and backward ops take 5 ms, 56%",
        ),
        ([span(5, 15, "forward")], RESIDENT, False, "compute", "the loss and metrics (67%"),
        ([span(5, 15, "input")], RESIDENT, False, "input", "inside the step"),
        ([], InputSpeed("feed", 0, 20), False, "input", "waits 15 ms for its batch, 75%"),
        ([], InputSpeed("feed", 45, 20), False, "input", "waits 45 ms for its batch, 90%"),
        ([], InputSpeed("feed", 0, 4.9), False, "compute", "100%"),  # reading overlaps the step
        ([span(0, 20, "aggregate", role=Role.WAIT)], RESIDENT, False, "aggregate", "75%"),
        ([span(5, 20, None)], RESIDENT, False, "other", "75%"),
        ([span(5, 20, "update")], RESIDENT, False, "update", "75%"),
        ([span(5, 20, "input", role=Role.COPY)], RESIDENT, False, "copies", "75%"),
        ([span(19, 20, "update")], RESIDENT, False, "overhead", "70%"),
        ([span(19, 20, "update")], RESIDENT, True, "warm_up", "trace a later one"),
    ],
)
def test_the_bottleneck(extra, speed, first, kind, words):
    even = [span(n, n + 1, "forward", f"l{n}") for n in range(5)]
    found = breakdown.summarize(even + extra, speed, ["CPU:0"], first)["bottleneck"]
    assert found["kind"] == kind and words in found["sentence"]


@pytest.mark.parametrize("phase", ["aggregate", "update", None])
def test_a_mesh_is_not_told_of_gradients_or_of_flags_that_it_refuses(phase):
    def told(on_mesh):
        summary = breakdown.summarize([span(0, 9, phase)], RESIDENT, ["CPU:0"], False, (), on_mesh)
        return re.findall("gradients|--xla|lazy_adam", summary["bottleneck"]["sentence"])

    assert told(False) and not told(True)


def test_readings_that_our_own_work_slowed_are_not_believed(monkeypatch):
    now = [1.0]

    def pass_time(seconds):
        now[0] += seconds

    def read(seconds):
        with clock.timing() as reading:
            pass_time(seconds)
            reading.steps = 10
        pass_time(1)

    monkeypatch.setattr(waits, "time", type("Time", (), {"perf_counter": lambda: now[0]}))
    clock = ReadClock()
    watch = InputWatch("feed", clock)
    read(0.5), read(0.2)
    watch.note_call(0, waited=0.5)
    assert watch.speed() == pytest.approx(("feed", 0, 20))  # all are doubtful: take the least
    pass_time(1)
    read(0.3), read(0.5)
    with watch.aside():
        read(9)
    watch.note_call(20, waited=0.7)
    assert watch.speed() == pytest.approx(("feed", 10, 40))


def test_a_pipeline_s_idle_share_and_slowest_stage_follow_from_its_passes():
    def kernel(device, number, start, end):
        origin = Origin(0, "forward", "dense", None, micro_batch=number)
        return Span(Role.WORK, device, start * 1e3, end * 1e3, "op", "Op", origin)

    # The second stage is at work from 2 to 10, though its first pass has a gap between kernels.
    spans = [kernel("CPU:0", 0, 0, 2), kernel("CPU:0", 1, 2, 4), kernel("CPU:1", 0, 2, 3)]
    spans += [kernel("CPU:1", 0, 5, 6), kernel("CPU:1", 1, 6, 10)]
    cut = [stages.Stage(["CPU:0"], "a"), stages.Stage(["CPU:1"], "b to c")]
    found = stages.summarize(spans, cut, step_ms=10)
    assert found["stages_busy"] == pytest.approx([0.4, 0.8])
    assert (found["idle"], found["together"]) == pytest.approx((0.4, 0.2))
    assert "The slowest is stage 1 (b to c)" in found["sentence"]
