"""Serves a contender that runs on TensorFlow, as ours do."""

import sys
from functools import partial

import trainer
from benchmarks.peers.serving import Run, serve
from trainer import Config
from trainer.devices.startup import load_tensorflow

# These have the threads that `python -m trainer --towers=2` chooses.
_ONE_THREAD_A_TOWER = ("trainer --towers=2", "MirroredStrategy loop, our threads")
# These keep the allocator that a user's program has. The others get the command's pool.
_UNTUNED = ("fit, default", "trainer.fit", "train_on_batch", "trainer.distribute")


def _matmul(_: str) -> Run:
    import tensorflow as tf

    square = tf.random.normal((2048, 2048))

    def run(steps: int) -> None:
        for _ in range(steps):
            (square @ square)[0, 0].numpy()

    return run


def main() -> None:
    load_tensorflow()
    from benchmarks.peers import bare, gpt_keras, keras_fit, ours
    from trainer.assembly import threads
    from trainer.devices import setup

    name, config = sys.argv[1], Config(towers=2)
    layout = setup.plan(config)
    if name in _ONE_THREAD_A_TOWER:
        threads.set_default(config, layout)
    if name not in _UNTUNED:
        setup.pool_host_memory(config, layout)
    setup.configure(config, layout)
    with ours.OPEN:
        serve(
            {
                "trainer": ours.trainer,
                "trainer --towers=2": partial(ours.trainer, towers=2),
                "trainer --towers=2 --reduce=ordered": partial(
                    ours.trainer, towers=2, reduce="ordered"
                ),
                "trainer --input=stream": partial(ours.trainer, input="stream"),
                "trainer --input=feed": partial(ours.trainer, input="feed"),
                "trainer --input=feed --steps_per_loop=1": partial(
                    ours.trainer, input="feed", steps_per_loop=1
                ),
                "bare TensorFlow loop": bare.loop,
                "fit, default": keras_fit.default,
                "trainer.fit": partial(keras_fit.default, fit=trainer.fit),
                "train_on_batch": keras_fit.on_batch,
                "trainer.distribute": partial(keras_fit.on_batch, wrap=trainer.distribute),
                "fit, tuned": partial(keras_fit.tuned, xla=False),
                "fit, tuned, XLA": partial(keras_fit.tuned, xla=True),
                "tuned fit on our layers": lambda model: keras_fit.tuned(
                    model, False, bare.our_network(model)
                ),
                "trainer, stock layers": lambda model: ours.trainer(model, build=gpt_keras.stock),
                "fit, XLA, our layers": gpt_keras.fit,
                "stock MirroredStrategy loop": keras_fit.mirrored,
                "MirroredStrategy loop, our threads": keras_fit.mirrored,
                "matmul": _matmul,
            }
        )


if __name__ == "__main__":
    main()
