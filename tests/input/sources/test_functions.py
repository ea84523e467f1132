import inspect
import pickle

import numpy as np
import pytest
from trainer.input.sources import Request, layout, open_inputs

PREAMBLE = """
import numpy as np
import trainer
x, y = np.arange(12.0).reshape(6, 2), np.arange(6) % 3
class Squares(trainer.Split):
    def __len__(self): return 10
    def take(self, rows): return trainer.Examples(rows[:, None] * 1.0, rows**2.0)
"""


@pytest.fixture
def function(tmp_path):
    def write(body, parameters="", name="mine"):
        (tmp_path / f"{name}.py").write_text(f"{PREAMBLE}\ndef data({parameters}):\n    {body}\n")
        return f"{tmp_path / name}.py:data"

    return write


@pytest.mark.parametrize(
    ("result", "tested"),
    [
        ("x, y", False),
        ("x.tolist(), y.tolist()", False),
        ("x, np.array(['a', 'b', 'c'])[y]", False),
        ("(x, y[:, None]), (x[:2], y[:2, None])", True),
        ("dict(x_train=x, y_train=y, x_test=x[:2], y_test=y[:2])", True),
    ],
)
def test_forms_of_result(result, tested, function, load, every):
    dataset = load(function(f"return {result}"))
    inputs, labels = every(dataset.train)
    assert inputs.tolist() == np.arange(12.0).reshape(6, 2).tolist()
    assert labels.tolist() == [0, 1, 2] * 2 and len(dataset.class_names) == 3
    assert (dataset.test is not None) == tested


def test_arguments_dict_inputs_and_no_labels(function, load, every):
    reference = function("return {'a': x * scale, 'b': list('uvwxyz')}, None", "scale")
    inputs, labels = every(load(reference, dataset_args={"scale": 2}).train)
    assert inputs["a"][5, 1] == 22 and inputs["b"].dtype == object and labels is None


def test_float_labels_are_quantities(function, load, every):
    dataset = load(function("return x, y[:, None] * 1.0"))
    assert not dataset.class_names and every(dataset.train).labels.shape == (6, 1)


def test_a_split_of_the_users_own(function, load, every):
    reference = function("return trainer.Dataset(Squares())")
    dataset = load(reference, test_split=0.3)
    inputs, labels = every(dataset.test)
    assert len(inputs) == 3 and np.array_equal(inputs[:, 0] ** 2, labels)
    assert every(open_inputs(Request(reference), layout(dataset))).inputs[9, 0] == 9


def test_a_generator_keeps_its_arguments_through_pickling(function, load):
    reference = function("yield np.full(batch_size, value)", "value, batch_size")
    test = function("return x, y", name="test")
    dataset = load(reference, dataset_args={"value": 7}, test_dataset=test)
    batches = pickle.loads(pickle.dumps(dataset.train.batches))
    assert list(inspect.signature(batches).parameters) == ["batch_size"]
    assert next(batches(batch_size=2)).tolist() == [7, 7]
    assert len(dataset.test) == 6 and len(dataset.class_names) == 3


@pytest.mark.parametrize(
    ("body", "flags", "message"),
    [
        ("pass", {}, "returned a NoneType"),
        ("return x, y, y, y", {}, "returned a tuple of 4"),
        ("return x, y - 1", {}, "y_train[0]: the label -1"),
        ("return [[1], [2, 3]], [0, 1]", {}, "different lengths"),
        ("return ['a', None], [0, 1]", {}, "x_train[1] is None"),
        ("return dict(x_train=x, y_trian=y)", {}, "Did you mean y_train?"),
        ("return trainer.Dataset(x)", {}, "must be a trainer.Split"),
        ("return x, y", {"image_size": 3}, "does not apply"),
        ("yield x", {"dataset_args": {"size": 3}}, "no argument 'size'"),
        ("yield x", {"dataset_args": {"seed": 3}}, "--seed"),
        ("yield x", {"validation_split": 0.1}, "no rows to hold out"),
    ],
)
def test_mistakes_are_named(body, flags, message, function, refusal):
    assert message in refusal(function(body), **flags)


def test_the_users_own_error_is_not_hidden(function, load, tmp_path):
    with pytest.raises(FileNotFoundError):
        load(function(f"open({str(tmp_path / 'absent')!r})"))
