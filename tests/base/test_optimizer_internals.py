"""Each private part of Keras's optimizers that we use."""

import keras
import tensorflow as tf
from keras import optimizers

from trainer.base import optimizer_internals


def test_an_optimizer_shows_the_rate_that_it_holds():
    schedule = optimizers.schedules.CosineDecay(0.1, 5)
    assert optimizer_internals.rate_of(optimizers.SGD(schedule)) is schedule
    assert isinstance(optimizer_internals.rate_of(optimizers.SGD(0.1)), keras.Variable)


def test_exclusions_and_choices_are_read_by_variable():
    a, bias, c = (keras.Variable(1.0, name=name) for name in ("a", "bias", "c"))
    first, second = optimizers.AdamW(), optimizers.SGD()
    first.exclude_from_weight_decay([a], ["bias"])
    assert [optimizer_internals.decays(first, v) for v in (a, bias, c)] == [False, False, True]
    both = optimizers.MultiOptimizer(optimizers.OptimizerMap(first, {"c": second}))
    assert [optimizer_internals.chosen_for(both, v) for v in (a, c)] == [first, second]


def test_a_copy_has_the_settings_and_none_of_the_state():
    original, weight = optimizers.SGD(9.0, momentum=0.5, clipvalue=2.0), keras.Variable(1.0)
    original.build([keras.Variable([1.0, 2.0])])
    made = optimizer_internals.unbuilt_copy(original, lambda: 0.25)
    for _ in range(2):
        made.apply([tf.constant(7.0)], [weight])
    assert weight.numpy() == 1 - 0.5 - 0.75
    assert len(made.variables) == 2 and original.iterations.numpy() == 0


def test_state_is_assigned_by_weight_unless_it_is_held_in_another_way():
    class Keyed(optimizers.SGD):
        def build(self, variables):
            super().build(variables)
            self.sums = {v.path: self.add_variable_from_reference(v) for v in variables}

    weights = [keras.Variable(0.0), keras.Variable([0.0])]
    adam, keyed, single = optimizers.Adam(0.5), Keyed(), Keyed()
    for optimizer, own in ((adam, weights), (keyed, weights), (single, weights[1:])):
        optimizer.build(own)
    state = optimizer_internals.adam_state(tf.constant([2.0]), tf.constant([3.0]))
    assert optimizer_internals.assign_state(adam, {1: state})
    assert [each.numpy().sum() for each in adam.variables] == [0, 0.5, 0, 0, 2, 3]
    assert not optimizer_internals.assign_state(keyed, {1: vars(single)})
