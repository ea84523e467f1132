"""Run folders made by hand, full of text that looks like markup."""

import json

import numpy as np
from trainer.input.waits import InputSpeed

from trainer.base.scopes import Origin
from trainer.report import figures
from trainer.timeline import breakdown, chrome, trace_files
from trainer.timeline.spans import Role, Span

ODD = "<b class=odd>\"a\" & 'b'<br></script><!--"


def write_trace(run, step, worker=0, ops=2):
    """Two ops fill the step, of which the second is the longer."""
    lengths = [(0, 250, "forward", "first"), (250, 1000 + step, "backward", ODD)]
    lengths += [(n / 10, n / 10 + 0.05, "update", f"v{n % 50}") for n in range(ops - 2)]
    spans = [
        Span(Role.WORK, "CPU:0", start, end, layer, "Op", Origin(0, phase, layer, None))
        for start, end, phase, layer in sorted(lengths)
    ]
    summary = breakdown.summarize(spans, InputSpeed("resident"), ["CPU:0", "CPU:1"], step == 1)
    path = trace_files.path_of(run, worker, step)
    path.parent.mkdir(parents=True, exist_ok=True)
    summary |= {"step": step, "worker": worker, "notes": []}
    path.write_text(json.dumps(chrome.trace(spans, summary)))


def write_run(run, devices=3):
    names = [f"CPU:{n}" for n in range(devices)]
    scores = {"examples": 9, "loss": 0.25, "accuracy": 0.875, ODD: 3}
    records = [
        {"step": n, "loss": None if n == 3 else 1 / n, ODD: n, "gpu_utilization": {"GPU:0": 15}}
        for n in range(1, 11)
    ]
    records[-1]["eval"] = scores
    transfer = {"tensor": ODD, "layer": ODD, "kind": "weights", "expected": True, "bytes": 1500}
    transfers = [transfer | {"source": names[0], "destination": name} for name in names[1:]]
    transfers += [transfer | {"source": name, "destination": names[0]} for name in names[1:]]
    transfers[-1] |= {"kind": "activation", "expected": False, "bytes": 2_000_000}
    finding = {"kind": "no_kernel", "layer": ODD, "message": ODD, "remedy": ODD, "predicted": True}
    contents = {
        "run.json": {"format_version": 1, "experiment": {"model": ODD}, "devices": names},
        "summary.json": {"format_version": 1, "status": "finished", "step": 10, "steps": 10}
        | {"strategy": "towers", "input": "feed", "xla": "off", "step_ms": 1.5}
        | {"eval": scores, "eval_split": "test"},
        "audit.json": {
            "target": "GPU",
            "predicted": True,
            "devices": [{"name": name, "ops": 12, "variable_bytes": 3000} for name in names],
            "transfers": transfers,
            "host_bytes_per_step": 0,
            "moved": [{"op": ODD, "asked": "GPU:0", "ran": "CPU:0", "why": ODD}],
            "findings": [finding],
        },
    }
    for name, value in contents.items():
        (run / name).write_text(json.dumps(value))
    (run / "metrics.jsonl").write_text("".join(json.dumps(record) + "\n" for record in records))
    (run / "flags.cfg").write_text(f"--dataset={ODD}{'/long' * 40}\n")
    figures.save(run, {ODD: np.linspace(0, 1, 24).reshape(4, 6)}, 10)
    for step in (2, 3, 4):
        write_trace(run, step)
    return run
