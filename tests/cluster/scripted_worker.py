"""A worker that does what each line of its input says, with the real strategy and no model."""

import random
import sys
import time

import psutil

from trainer.devices.startup import load_tensorflow

load_tensorflow()

import tensorflow as tf  # noqa: E402

from trainer import Config  # noqa: E402
from trainer.cluster import discovery, health, messages  # noqa: E402
from trainer.devices import setup  # noqa: E402
from trainer.strategies.multi_worker import MultiWorker  # noqa: E402
from trainer.strategies.strategy import Options  # noqa: E402

TIMEOUT = 4


def total(strategy, value):
    return strategy.add([value])


def steps(strategy, count, seconds="0"):
    """One call of a loop whose steps each take this long, and then sum a 1."""

    @tf.function
    def loop():
        result = 0.0
        for _ in tf.range(int(count)):
            tf.autograph.experimental.set_loop_options(parallel_iterations=1)
            one = tf.numpy_function(lambda _: time.sleep(float(seconds)) or 1.0, [result], "double")
            result += total(strategy, tf.reshape(tf.cast(one, tf.float32), []))
        return result

    return int(loop())


def rows(strategy, *counts):
    """Sparse sums through one trace, with this many rows of this worker's in each."""

    @tf.function(input_signature=[tf.TensorSpec([None], tf.int32)])
    def gathered(indices):
        sparse = total(strategy, tf.IndexedSlices(tf.cast(indices[:, None], "float"), indices))
        return sparse.indices, sparse.values[:, 0]

    results = [gathered(tf.range(int(count)) + 100 * strategy.worker) for count in counts]
    return [[part.numpy().tolist() for part in result] for result in results]


def pieces(strategy, *sizes):
    """Whether each worker's random bytes arrive, in collectives of 100 bytes."""
    messages._PIECE = 100
    sent = [random.Random(size).randbytes(int(size)) for size in sizes]
    return strategy.exchange(sent[strategy.worker]) == sent


ACTIONS = {
    "pieces": pieces,
    "steps": steps,
    "rows": rows,
    "exchange": lambda strategy, size: [len(m) for m in strategy.exchange(b"x" * int(size))],
    "sleep": lambda strategy, seconds: time.sleep(float(seconds)),
    "threads": lambda strategy: psutil.Process().num_threads(),
}

if __name__ == "__main__":
    health._QUIET_SECONDS = 0.5
    config = Config(strategy="multi_worker", worker_timeout=TIMEOUT)
    layout = setup.configure(config)
    print("loaded", flush=True)
    input()  # so that a slow import does not count against the timeout
    strategy = MultiWorker(Options(worker_timeout=TIMEOUT, cluster=discovery.find(config)), layout)
    print("listening", flush=True)
    with strategy.running():
        for name, *arguments in map(str.split, sys.stdin):
            print("answer", ACTIONS[name](strategy, *arguments), flush=True)
