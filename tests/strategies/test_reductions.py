import numpy as np
import pytest
import tensorflow as tf

from trainer.strategies import reductions
from trainer.strategies.buckets import GRADIENTS, Member, Packing


def in_buckets(reduce, terms, devices, below):
    """Each name's sum on each device."""
    members = [Member(name, tf.TensorSpec(t[0].shape), (), "w") for name, t in terms.items()]
    totals = {name: [] for name in terms}
    for bucket in Packing(below).buckets(GRADIENTS, members):
        packed = [
            bucket.pack(dict(zip(terms, own, strict=True)))
            for own in zip(*terms.values(), strict=True)
        ]
        for total in reduce(packed, devices, bucket.number):
            for name, value in bucket.unpack(total).items():
                totals[name].append(value)
    return totals


@pytest.mark.parametrize("name", ["add_n", "ring"])
def test_every_device_gets_the_very_same_sum_of_any_shapes(name):
    random = np.random.default_rng(0)
    for count in (1, 2, 3, 5, 8):
        devices = [f"CPU:{index}" for index in range(count)]
        shapes = [(), (1,), (count + 1,), *(tuple(random.integers(1, 6, 2)) for _ in range(3))]
        arrays = {
            f"w/{n}": random.normal(size=(count, *shape)).astype("float32")
            for n, shape in enumerate(shapes)
        }
        terms = {key: list(map(tf.constant, value)) for key, value in arrays.items()}
        for key, totals in in_buckets(reductions.BY_NAME[name], terms, devices, 30).items():
            assert len({total.numpy().tobytes() for total in totals}) == 1 and len(totals) == count
            np.testing.assert_allclose(totals[0], arrays[key].sum(0, dtype=np.float64), atol=2e-6)


def test_small_gradients_travel_as_one_and_in_half_precision():
    seen = []

    def spy(terms, devices, turn):
        seen.append((terms[0].shape, terms[0].dtype))
        return terms

    terms = {"w/a": [tf.ones(3)], "w/big": [tf.ones(100)], "w/b": [tf.ones((2, 2))]}
    totals = in_buckets(reductions.narrowed(spy, tf.float16), terms, ["CPU:0"], 100)
    assert seen == [((7,), tf.float16), ((100,), tf.float16)]
    assert (totals["w/b"][0].shape, totals["w/b"][0].dtype) == ((2, 2), tf.float32)


def test_nccl_is_one_op_a_gpu_under_one_name():
    with tf.Graph().as_default():
        totals = reductions.nccl([tf.ones(2), tf.ones(2)], ["GPU:0", "GPU:1"], 0)
    assert [total.device for total in totals] == ["/device:GPU:0", "/device:GPU:1"]
    assert len({total.op.get_attr("shared_name") for total in totals}) == 1


def test_buckets_keep_to_their_capacity_one_type_and_one_home():
    random = np.random.default_rng(0)
    members = [
        Member(str(n), tf.TensorSpec([size], ["float32", "float64", "int64"][kind]), (home,), "w")
        for n, (size, kind, home) in enumerate(random.integers(0, [40, 3, 2], (300, 3)).tolist())
    ]
    buckets = Packing(below=100, capacity=400).buckets(GRADIENTS, members)
    assert sorted(m.name for b in buckets for m in b.members) == sorted(m.name for m in members)
    shared = [bucket.members for bucket in buckets if len(bucket.members) > 1]
    assert len(shared) > 8
    for together in shared:
        assert len({(member.spec.dtype, member.homes) for member in together}) == 1
        sizes = [member.bytes for member in together]
        assert max(sizes) < 100 and sum(sizes) <= 400 and together[0].spec.dtype.is_floating
