"""Towers on CPUs share their memory, and XLA compiles a kernel for each place in a bucket."""

from tests.support import toy
from trainer import Config
from trainer.assembly.experiment import open_experiment
from trainer.strategies.buckets import GRADIENTS, WEIGHTS


def test_on_cpus_only_gradients_are_packed_and_no_program_unpacks_them():
    with open_experiment(Config(**toy("plain", "plain_data", towers=2, xla="on"))) as run:
        run.advance(1)
        assert run.xla.update_is_program
        assert {b.kind for b in run.buckets if b.members[1:]} & {GRADIENTS, WEIGHTS} == {GRADIENTS}
        functions = run.loop.function.graph.as_graph_def().library.function
    places = {
        "_XlaMustCompile" in function.attr and function.attr["_XlaMustCompile"].b
        for function in functions
        if any(node.op == "SplitV" and "bucket" in node.name for node in function.node_def)
    }
    assert places == {False}
