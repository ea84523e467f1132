"""Variables whose values are on a mesh behave as any others, and the host holds few of them."""

import numpy as np
import pytest
import tensorflow as tf

from trainer.base import variable_internals
from trainer.run_folder import bundles
from trainer.run_folder.checkpoints import Checkpoints
from trainer.spmd import devices, program
from trainer.spmd import store as stores
from trainer.spmd.requests import Requests


@pytest.fixture
def store():
    return stores.Store(devices.alone({"fsdp": 2, "model": 2}), Requests())


def bytes_on_host(variables):
    handles = map(variable_internals.handle_of, variables)
    return sum(
        tf.raw_ops.ReadVariableOp(resource=h, dtype="float32").numpy().nbytes for h in handles
    )


@pytest.mark.parametrize("seed", range(3))
def test_any_order_of_uses_on_the_host_and_on_the_mesh_gives_numpy_s_values(store, seed):
    random, wanted = np.random.default_rng(seed), np.arange(24, dtype="float32").reshape(4, 6)
    variable = tf.Variable(wanted)
    traced_add = tf.function(lambda: variable.assign_add(tf.ones([4, 6]))).get_concrete_function()
    store.lay_out({store.adopt(variable): (("fsdp",), ("model",))})
    turn = tf.function(lambda: variable.assign(1 - variable[::-1])).get_concrete_function()
    on_mesh = program.Program(store, turn, program.Rows(None, 0))
    first = np.eye(4, 1, dtype="float32")
    uses = [
        (on_mesh, lambda x: 1 - x[::-1]),
        (traced_add, lambda x: x + 1),
        (lambda: variable.assign(wanted * 2), lambda x: x * 2),
        (lambda: variable.assign(variable / 2), lambda x: x / 2),
        (lambda: variable[0].assign(np.zeros(6)), lambda x: x * (1 - first)),
        (lambda: variable.scatter_add(tf.IndexedSlices([[3.0] * 6], [0])), lambda x: x + 3 * first),
        (lambda: np.testing.assert_array_equal(variable, wanted), lambda x: x),
        (lambda: np.testing.assert_array_equal(tf.negative(variable), -wanted), lambda x: x),
    ]
    for number in random.integers(len(uses), size=60):
        uses[number][0]()
        wanted = uses[number][1](wanted)
    np.testing.assert_array_equal(variable, wanted)


def test_the_host_never_holds_more_than_a_few_large_variables(store, monkeypatch):
    monkeypatch.setattr(stores, "LENT_BYTES", 0)
    with store.taking_large_variables():
        variables = [tf.Variable(tf.fill([bundles.LARGE], float(n))) for n in range(20)]
    assert bytes_on_host(variables) == 0
    for variable in variables:
        variable.assign_add(tf.ones_like(variable))
    assert 0 < bytes_on_host(variables) <= 9 * 4 * bundles.LARGE
    assert [float(variable[-1]) for variable in variables] == list(range(1, 21))


def test_pieces_are_one_tensor_to_tensorflow_and_any_slice_of_it_can_be_read(store, tmp_path):
    value = np.random.default_rng(0).normal(size=(4, 3, 6)).astype("float32")
    variable = tf.Variable(value)
    store.lay_out({(held := store.adopt(variable)): (("model",), (), ("fsdp",))})
    values = {"split": held, "plain": np.int64(3)}
    edges = bundles.edges(values)["split"]
    assert (edges.min(), edges.max()) == (value.min(), value.max())
    bundles.write(str(tmp_path / "a"), values)
    reader = tf.train.load_checkpoint(str(tmp_path / "a"))
    assert reader.get_variable_to_shape_map() == {"split": [4, 3, 6], "plain": []}
    np.testing.assert_array_equal(reader.get_tensor("split"), value)
    stored = bundles.Stored(tmp_path / "a", "split", value.shape, value.dtype)
    np.testing.assert_array_equal(stored[1:3, :, 2:5], value[1:3, :, 2:5])


def test_a_worker_that_is_lost_in_a_save_is_not_taken_for_a_full_disk(store, tmp_path, monkeypatch):
    def lost(*words):
        raise tf.errors.UnavailableError(None, None, "Connection reset by peer")

    store.lay_out({(held := store.adopt(tf.Variable(np.ones(4, "float32")))): (("fsdp",),)})
    monkeypatch.setattr(store.requests, "ask", lost)
    with pytest.raises(tf.errors.UnavailableError):
        Checkpoints(tmp_path).save(1, {"split": held}, {})
    assert not any((tmp_path / "checkpoints").iterdir())
