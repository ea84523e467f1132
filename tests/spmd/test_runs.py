"""Whole runs on a mesh, alone and on two workers, and the commands around them."""

import importlib.util
import json
import signal
from pathlib import Path

import keras
import numpy as np
import psutil
import pytest

from tests.cluster.processes import wait_for, workers
from tests.spmd import models
from tests.support import as_argv, largest_difference, records, saved_weights, start, toy
from tests.toys import plain_data
from trainer import Config, RunError, train
from trainer.assembly import warm_start
from trainer.cli.main import main
from trainer.cluster import local
from trainer.run_folder import bundles

pytestmark = [pytest.mark.usefixtures("in_tmp"), pytest.mark.slow]
WIDE = toy(data="plain_data", batch_size=8, ema=0.5) | {"model": f"{models.__file__}:wide"}
SPMD = {"strategy": "spmd", "mesh": "fsdp=2,model=2"}


def finished(processes):
    outputs = [process.communicate()[0] for process in processes]
    assert [process.returncode for process in processes] == [0] * len(processes), outputs
    return outputs


def test_a_run_goes_from_any_mesh_or_strategy_to_any_other_and_is_looked_at(capsys):
    whole = train(Config(**WIDE, run_dir="whole", xla="off"))
    train(Config(**WIDE, **SPMD, run_dir="run", stop_after=3, trace_steps="2"))
    assert "b/kernel       model:fsdp" in capsys.readouterr().out
    audit = json.loads(Path("run/audit.json").read_text())
    assert audit["mesh"]["layouts"]["wide/a/kernel"] == "fsdp:model"
    assert all(each in Path("run/report.html").read_text() for each in ("all-gather", "fsdp:model"))
    step = json.loads(Path("run/timeline/step_000002.json").read_text())["summary"]
    assert list(step["busy"]) == [f"CPU:{n}" for n in range(4)] and all(step["busy"].values())
    assert "b" in [each["layer"] for each in step["layers"]] and step["parts_ms"]["aggregate"] > 0
    train(Config(**WIDE, run_dir="run", stop_after=6, xla="off"))
    summary = train(Config(**WIDE, strategy="spmd", mesh="data=2,fsdp=4", run_dir="run"))
    assert largest_difference(saved_weights("run"), saved_weights("whole")) < 1e-5
    assert summary["eval"] == pytest.approx(whole["eval"], abs=1e-5)
    capsys.readouterr()
    assert main(["eval", "run", "--json", *as_argv(SPMD)]) == 0
    assert json.loads(capsys.readouterr().out)["eval"] == pytest.approx(whole["eval"], abs=1e-5)


def test_adapters_are_saved_without_their_base_and_resume():
    flags = WIDE | {"lora": 2, "ema": None, "steps": 4}
    train(Config(**flags, run_dir="whole", xla="off"))
    train(Config(**flags, **SPMD, run_dir="run", stop_after=2))
    train(Config(**flags, **SPMD, run_dir="run"))
    assert largest_difference(saved_weights("run"), saved_weights("whole")) < 1e-5


def test_init_from_takes_large_weights_in_turn(monkeypatch):
    train(Config(**WIDE | {"lora": 2, "ema": None, "steps": 2}, run_dir="adapted", xla="off"))
    flags = WIDE | {"steps": 1}
    train(Config(**flags, init_from="adapted", run_dir="whole", xla="off"))
    read, large = warm_start._read, []

    def watched(*arguments):
        found = read(*arguments)
        large.extend(each for each in found.values() if each.size >= bundles.LARGE)
        return found

    monkeypatch.setattr(warm_start, "_read", watched)
    train(Config(**flags, **SPMD, init_from="adapted", run_dir="run"))
    assert largest_difference(saved_weights("run"), saved_weights("whole")) < 1e-5
    train(Config(**flags, **SPMD, init_from="whole/weights.npz", run_dir="next"))
    assert len(large) >= 2 and not any(isinstance(each, np.ndarray) for each in large)


def test_a_step_that_is_not_finite_is_explained():
    def model(spec):
        root = keras.layers.Lambda(keras.ops.sqrt, name="root")
        return keras.Sequential([keras.Input((6,)), root, keras.layers.Dense(3)])

    with pytest.raises(RunError, match="(?s)Step 1.*Sqrt.*root"):
        train(Config(**toy(data="plain_data") | {"model": model}, **SPMD, run_dir="run"))


def test_verify_tries_the_mesh(capsys):
    flags = as_argv(toy(steps=3, towers=2) | {"mesh": "fsdp=2,model=2", "only": "spmd"})
    assert main(["verify", *flags]) == 0
    assert "OK: the same weights in 1 of 1 way." in capsys.readouterr().out


def test_two_workers_read_their_own_rows_write_their_own_parts_and_serve_the_chief():
    flags = WIDE | {"model": f"{models.__file__}:watched", "steps": 30, "log_every": 10}
    train(Config(**flags, run_dir="whole", xla="off"))
    argv = as_argv(flags | SPMD | {"run_dir": "run"})
    finished([start(*argv, "--local_workers=2", "--stop_after=15")])
    assert len(list(Path("run/checkpoints/step_000015").glob("*.data-*"))) == 3
    assert json.loads(Path("run/summary.json").read_text())["input"] == "stream"
    port = local.free_addresses(1)[0].rpartition(":")[2]
    meeting = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(int(port) - 1), "WORLD_SIZE": "2"}
    finished([start(*argv, "--mesh=model=2", env=meeting | {"RANK": rank}) for rank in "10"])
    assert largest_difference(saved_weights("run"), saved_weights("whole")) < 1e-5
    found, wanted = ([r["largest"] for r in records(n) if "largest" in r] for n in ("run", "whole"))
    assert len(wanted) == 3 and found == pytest.approx(wanted, abs=1e-5)


def test_workers_that_read_at_other_speeds_run_one_program_and_other_programs_are_stopped():
    flags = WIDE | {"dataset": f"{models.__file__}:slow_on_worker_1", "steps": 12}
    train(Config(**flags, run_dir="whole", xla="off"))
    finished([start(*as_argv(flags | SPMD), "--local_workers=2", "--run_dir=run")])
    assert largest_difference(saved_weights("run"), saved_weights("whole")) < 1e-5

    flags = WIDE | SPMD | {"model": f"{models.__file__}:other_on_worker_1", "run_dir": "other"}
    job = start(*as_argv(flags), "--local_workers=2")
    assert "traced different programs" in job.communicate()[0] and job.returncode == 1


@pytest.mark.parametrize(("lost", "how"), [(0, signal.SIGKILL), (1, signal.SIGSTOP)])
def test_workers_listen_on_loopback_and_a_lost_one_ends_the_other_with_its_name(lost, how):
    flags = WIDE | SPMD | {"steps": 10**6, "log_every": 5, "worker_timeout": 4, "run_dir": "run"}
    with workers(as_argv(flags), as_argv(flags)) as (processes, addresses):
        wait_for(processes[0], "step_ms")
        for process, address in zip(processes, addresses, strict=True):
            worker = psutil.Process(process.pid)
            own = [each for p in (worker, *worker.children()) for each in p.net_connections()]
            open_at = {each.laddr for each in own if each.status == "LISTEN"}
            others = {each.ip for each in open_at if not address.endswith(f":{each.port}")}
            assert others and others <= {"127.0.0.1", "::ffff:127.0.0.1"}
        processes[lost].send_signal(how)
        output = processes[1 - lost].communicate(timeout=60)[0]
        assert processes[1 - lost].returncode == 1, output
        assert f"no answer from worker {lost} ({addresses[lost]})" in output


def test_a_loop_of_one_s_own_works_in_a_cluster():
    script = (
        "import os, numpy as np, trainer\n"
        "from tests.spmd.models import two_passes\n"
        "from tests.toys import plain_data\n"
        "step = trainer.distribute(two_passes, strategy='spmd', mesh='fsdp=2', run_dir='run')\n"
        "step.train_on_batch(*plain_data(8)[0])\n"
        "if '\"index\": 1' in os.environ['TF_CONFIG']:\n"
        "    np.save('first.npy', step.model.get_weights()[0])\n"
        "step.train_on_batch(*plain_data(8)[0])\n"
        "step.save()\n"
        "step.close()\n"
        "np.save(f'last{os.getpid()}.npy', step.model.get_weights()[0])\n"
    )
    Path("own_loop.py").write_text(script)
    with workers([], [], module="own_loop") as (processes, _):
        finished(processes)
    model = models.two_passes()
    for names in (["first.npy"], [f"last{process.pid}.npy" for process in processes]):
        model.train_on_batch(*plain_data(8)[0])
        for name in names:
            np.testing.assert_allclose(np.load(name), model.get_weights()[0], atol=1e-5)
    np.testing.assert_allclose(
        saved_weights("run")["sam/hidden/kernel"], model.weights[0], atol=1e-5
    )


def test_it_is_compiled_for_cards_that_tensorflow_cannot_compile_for():
    """In a process of its own, as JAX looks for its plug-in only once."""
    if not importlib.util.find_spec("jax_cuda12_plugin"):
        pytest.skip("needs jax-cuda12-plugin")
    flags = {name: value for name, value in WIDE.items() if name != "steps"}
    flags |= {"strategy": "spmd", "mesh": "fsdp=8,model=2", "batch_size": 16, "card": "B200"}
    (output,) = finished([start("audit", *as_argv(flags), "--strict", env={"XLA_FLAGS": ""})])
    audit = json.loads(Path("audit.json").read_text())
    assert "COMPILED for 16 devices as fsdp=8,model=2" in output and audit["memory"]["fits"]
    (device,) = audit["memory"]["devices"]
    assert device["bytes_by_role"]["weights"] == pytest.approx(4 * 512 * 512 / 16, rel=0.1)
    assert device["evaluation_peak_bytes"] and audit["mesh"]["collectives"]
