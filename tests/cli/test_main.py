import re
import subprocess
import sys

import pytest

import trainer
from tests.support import ROOT, as_argv, toy
from trainer.cli import commands
from trainer.cli.main import main


@pytest.mark.parametrize(
    ("argv", "message"),
    [
        ("--model=cifar_cn", "Did you mean cifar_cnn"),
        ("--model=net.py", "net.py:build"),
        ("--model=absent.py:build", "no file absent.py"),
        ("--towrs=2", "Did you mean --towers"),
        ("trian", "Did you mean train"),
        ("--towers=2 eval", "takes flags only"),
        ("--towers", "Missing value"),
        ("--batch_size=0", "at least 1"),
        ("--batch_size=1.5", "whole number"),
        ("--learning_rate=nan", "must be a number"),
        ("--batch_size=5 --towers=3 --grad_accum=2", "--batch_size=6 or more"),
        ("--steps=5 --epochs=1", "exclude each other"),
        ("--devices=tpu:0", "not a device"),
        ("--devices=GPU:0 --dataset=fashion_sample", "no GPU:0.*nearest is CPU:0"),
        ("--towers=3 --devices=CPU:0,CPU:1", "names 2"),
        ("--reduce=ring", "--strategy=replicated"),
        (
            "--strategy=replicated --reduce=nccl --towers=2 --dataset=fashion_sample",
            "Use --reduce=add_n",
        ),
        ("--strategy=mirrored --variable_device=CPU:0", "would have no effect"),
        ("--optimizer=sgd --momentum=0.5", "needs --optimizer=momentum"),
        ("--optimizer=sgd --momentum=0", "needs --optimizer=momentum"),
        ("--worker_index=0", "needs --strategy=multi_worker"),
        ("--reduce=ordered --resident_split", "depend on the replicas"),
        ("--gpu_memory_growth --gpu_memory_mb=100", "exclude each other"),
        ("--gpu_memory_fraction=0.5 --dataset=fashion_sample", "needs a GPU"),
        ("--trace_steps=0", "count from 1"),
        ("--config=cifar49", "Did you mean cifar94"),
        ("--dataset=cifar10 --data_dir=absent", "--data_dir"),
        ("eval --learning_rate=1", "`eval` would ignore --learning_rate"),
        ("eval absent", "not a run folder"),
    ],
)
def test_a_mistake_exits_2_with_its_cause_and_remedy(in_tmp, capsys, argv, message):
    assert main(argv.split()) == 2
    error = capsys.readouterr().err
    assert re.search(message, error) and len(error.splitlines()) <= 3
    assert not list(in_tmp.glob("runs/*"))


def test_help_and_flag_errors_answer_before_tensorflow_loads():
    script = (
        "import sys, trainer; from trainer.cli.main import main; from trainer.cli.commands import "
        "NAMES\n"
        "codes = [main([name, '--help']) for name in NAMES] + [main(['--help']), "
        "main(['--towers=0']) - 2]\n"
        "trainer.Config(model='cifar_cnn'); trainer.train\n"
        "sys.exit(any(codes) or 'tensorflow' in sys.modules)"
    )
    assert (
        subprocess.run([sys.executable, "-c", script], cwd=ROOT, capture_output=True).returncode
        == 0
    )


@pytest.mark.parametrize("name", commands.NAMES)
def test_a_command_s_help_is_short_and_has_an_example(name, capsys):
    assert main([name, "--help"]) == 0
    output = capsys.readouterr().out
    assert "Example: python -m trainer" in output and len(output.splitlines()) < 80
    assert ("--stop_after" in output) == (name == "train") or name == "sweep"


def test_a_model_s_own_data_is_replaced_aloud_and_briefly(in_tmp, capsys):
    assert main(["--model=mlp", "--data_dir=absent", "--xla=off"]) == 0
    output = capsys.readouterr()
    assert "with fashion_sample in place of mnist" in output.err
    result = re.search(
        r"result +step 600 on fashion_sample.*accuracy (\S+) .*NOT mnist.*--data_dir", output.out
    )
    assert float(result[1]) > 0.75


def test_an_error_in_the_user_s_model_keeps_its_traceback(in_tmp):
    (in_tmp / "models.py").write_text("def build(spec):\n    return 1 / 0\n")
    with pytest.raises(ZeroDivisionError):
        main(as_argv(toy() | {"model": "models.py:build"}))


def test_the_public_api_is_declared():
    assert sorted(trainer.__all__) == sorted(
        [
            "Batch",
            "Config",
            "DataSpec",
            "Dataset",
            "Examples",
            "Generated",
            "Group",
            "Phase",
            "RunError",
            "Split",
            "Task",
            "UsageError",
            "attention",
            "distribute",
            "fit",
            "load",
            "train",
        ]
    )
    assert all(getattr(trainer, name).__doc__ for name in trainer.__all__)


def test_a_file_that_the_users_code_leaves_open_is_flushed_at_the_end(in_tmp, fresh_processes):
    (in_tmp / "net.py").write_text(
        "log = open('log.txt', 'w')\n"
        "def build(spec):\n"
        "    log.write('built')\n"
        "    from trainer import UsageError\n"
        "    raise UsageError('That is all.')\n"
    )
    command = [sys.executable, "-m", "trainer", "--model=net.py:build", "--dataset=fashion_sample"]
    assert subprocess.run(command, capture_output=True).returncode == 2
    assert (in_tmp / "log.txt").read_text() == "built"
