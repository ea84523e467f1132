"""Small Keras programs of the kinds that people write. Each gives a compiled model and its data."""

import keras
import numpy as np
import tensorflow as tf
from keras import layers, ops

RANDOM = np.random.default_rng(0)
ROWS = 14
PICTURES, OTHERS, NOISE = RANDOM.uniform(size=(3, ROWS, 4, 4, 1)).astype("float32")
VECTORS = RANDOM.normal(size=(3, ROWS, 4)).astype("float32")
CLASSES = RANDOM.integers(0, 3, ROWS)
WORDS = RANDOM.integers(1, 6, (2, ROWS, 5)) * (np.arange(5) < RANDOM.integers(2, 6, (2, ROWS, 1)))
LOGITS = keras.losses.SparseCategoricalCrossentropy(from_logits=True)


def sgd():
    return keras.optimizers.SGD(0.1, momentum=0.9)


def dense(*widths, shape=(4,)):
    hidden = [layers.Dense(width, "tanh") for width in widths[:-1]]
    return keras.Sequential(
        [keras.Input(shape), layers.Flatten(), *hidden, layers.Dense(widths[-1])]
    )


def convolutions():
    made = layers.Conv2D(2, 3, padding="same", activation="tanh"), layers.Conv2D(1, 1)
    return keras.Sequential([keras.Input((4, 4, 1)), *made])


class Custom(keras.Model):
    """A model with networks by name, and a tracker of its loss."""

    def __init__(self, **networks):
        super().__init__()
        for name, network in networks.items():
            setattr(self, name, network)
        self.tracker = keras.metrics.Mean(name="loss")
        self.compile(sgd(), jit_compile=False)

    @property
    def metrics(self):
        return [self.tracker]

    def descend(self, tape, loss, weights):
        self.optimizer.apply_gradients(zip(tape.gradient(loss, weights), weights, strict=True))
        self.tracker.update_state(loss)
        return {"loss": self.tracker.result()}


def vae():
    class Vae(Custom):
        def train_step(self, data):
            ((pictures, noise),) = data
            with tf.GradientTape() as tape:
                mean, log_variance = ops.split(self.encoder(pictures), 2, axis=1)
                logits = self.decoder(mean + ops.exp(log_variance / 2) * noise)
                errors = ops.binary_crossentropy(ops.reshape(pictures, (-1, 16)), logits, True)
                divergence = ops.sum(mean**2 + ops.exp(log_variance) - 1 - log_variance, 1) / 2
                loss = ops.mean(ops.sum(errors, 1)) + ops.mean(divergence)
            return self.descend(tape, loss, self.trainable_weights)

    model = Vae(encoder=dense(5, 8, shape=(4, 4, 1)), decoder=dense(5, 16))
    return model, {"x": tf.data.Dataset.from_tensor_slices(((PICTURES, VECTORS[0]),)).batch(7)}


def cycle_gan():
    class CycleGan(Custom):
        def train_step(self, data):
            def error(values, wanted):
                return ops.mean(ops.square(values - wanted))

            x, y = data
            with tf.GradientTape(persistent=True) as tape:
                fake_y, fake_x = self.to_y(x), self.to_x(y)
                losses = {
                    "to_y": error(self.is_y(fake_y), 1) + ops.mean(ops.abs(self.to_x(fake_y) - x)),
                    "to_x": error(self.is_x(fake_x), 1) + ops.mean(ops.abs(self.to_y(fake_x) - y)),
                    "is_y": error(self.is_y(y), 1) + error(self.is_y(fake_y), 0),
                    "is_x": error(self.is_x(x), 1) + error(self.is_x(fake_x), 0),
                }
            weights = [getattr(self, name).trainable_variables for name in losses]
            gradients = list(map(tape.gradient, losses.values(), weights))
            for optimizer, *update in zip(self.optimizers, gradients, weights, strict=True):
                optimizer.apply(*update)
            return losses

    model = CycleGan(**{name: convolutions() for name in ("to_y", "to_x", "is_y", "is_x")})
    model.optimizers = [sgd() for _ in range(4)]
    return model, {"x": PICTURES, "y": OTHERS}


def diffusion():
    class Diffusion(Custom):
        def train_step(self, data):
            (pictures, angles), noise = data
            noisy = ops.cos(angles) * pictures + ops.sin(angles) * noise
            with tf.GradientTape() as tape:
                loss = keras.losses.mean_absolute_error(noise, self.network(noisy, training=True))
                loss = loss / 100  # which the tape sums
            logs = self.descend(tape, loss, self.network.trainable_weights)
            for weight, average in zip(self.network.weights, self.average.weights, strict=True):
                average.assign(0.7 * average + 0.3 * weight)
            return logs

    model = Diffusion(network=convolutions(), average=convolutions())
    return model, {"x": (PICTURES, OTHERS[:, :1, :1]), "y": NOISE}


def siamese():
    class Siamese(Custom):
        def train_step(self, data):
            with tf.GradientTape() as tape:
                anchor, near, far = map(self.embedding, data)
                gap = ops.sum((anchor - near) ** 2, -1) - ops.sum((anchor - far) ** 2, -1)
                loss = ops.maximum(gap + 0.5, 0) / 10
            return self.descend(tape, loss, self.trainable_weights)

    triplets = tf.data.Dataset.from_tensor_slices(tuple(VECTORS)).batch(8)
    return Siamese(embedding=dense(5, 2)), {"x": triplets}


def simsiam():
    class SimSiam(Custom):
        def train_step(self, data):
            def distance(p, z):
                return ops.mean(keras.losses.cosine_similarity(p, ops.stop_gradient(z)))

            with tf.GradientTape() as tape:
                one, two = (self.encoder(view, training=True) for view in data)
                loss = distance(self.predictor(one), two) + distance(self.predictor(two), one)
            return self.descend(tape, loss, self.trainable_variables)

    norm = layers.BatchNormalization(synchronized=True)
    encoder = keras.Sequential([keras.Input((4,)), layers.Dense(4, use_bias=False), norm])
    return SimSiam(encoder=encoder, predictor=dense(2, 4)), {"x": VECTORS[0], "y": VECTORS[1]}


def distiller():
    class Distiller(keras.Model):
        def __init__(self):
            super().__init__()
            self.teacher, self.student = dense(6, 3), dense(3)
            self.teacher.trainable = False

        def call(self, x):
            return self.student(x)

        def compute_loss(self, x=None, y=None, y_pred=None, sample_weight=None, training=True):
            soft = ops.softmax(self.teacher(x) / 3), ops.softmax(y_pred / 3)
            return 0.1 * LOGITS(y, y_pred) + 9 * keras.losses.KLDivergence()(*soft)

    model = Distiller()
    model.compile(sgd(), metrics=[keras.metrics.SparseCategoricalAccuracy()], jit_compile=False)
    return model, {"x": VECTORS[0], "y": CLASSES, "validation_split": 0.3}


def seq2seq():
    source, target = (keras.Input((None,), dtype="int32") for _ in range(2))
    state = layers.GRU(3)(layers.Embedding(6, 3, mask_zero=True)(source))
    decoder = layers.GRU(3, return_sequences=True)
    decoded = decoder(layers.Embedding(6, 3, mask_zero=True)(target), initial_state=state)
    model = keras.Model([source, target], layers.Dense(6)(decoded))
    model.compile(keras.optimizers.SGD(0.1), LOGITS, metrics=["accuracy"], jit_compile=False)
    return model, {"x": [WORDS[0], WORDS[1][:, :-1]], "y": WORDS[1][:, 1:], "batch_size": 7}


def detector():
    def box_loss(boxes, predicted):
        is_real = ops.cast(boxes[..., 0] >= 0, "float32")
        return ops.sum(is_real * keras.losses.huber(boxes, predicted)) / ops.sum(is_real)

    def example(picture, count):
        return picture, picture[: count + 1, :, 0]

    model = keras.Sequential([dense(5, 12, shape=(4, 4, 1)), layers.Reshape((3, 4))])
    model.compile(sgd(), box_loss, jit_compile=False)
    rows = tf.data.Dataset.from_tensor_slices((PICTURES, CLASSES)).map(example)
    return model, {"x": rows.padded_batch(7, ([4, 4, 1], [3, 4]), -1.0)}


def mixture_of_experts():
    class Mixture(layers.Layer):
        def build(self, shape):
            self.router, self.experts = dense(3), [dense(3) for _ in range(3)]

        def call(self, x):
            gates = ops.softmax(self.router(x))
            chosen = ops.one_hot(ops.argmax(gates, 1), 3)
            has_room = ops.cast(ops.cumsum(chosen, 0) <= 3, "float32")
            self.add_loss(3 * ops.sum(ops.mean(chosen, 0) * ops.mean(gates, 0)))
            outputs = ops.stack([expert(x) for expert in self.experts], 1)
            return ops.einsum("be,bec->bc", chosen * has_room * gates, outputs)

    model = keras.Sequential([keras.Input((4,)), Mixture()])
    model.compile(sgd(), LOGITS, jit_compile=False)
    return model, {"x": VECTORS[0], "y": CLASSES}


def gradient_penalty():
    class Critic(Custom):
        def train_step(self, data):
            real, fake = data
            for _ in range(2):
                with tf.GradientTape() as tape:
                    between = (real + fake) / 2
                    with tf.GradientTape() as inner:
                        inner.watch(between)
                        scores = self.critic(between)
                    slopes = tf.norm(inner.gradient(scores, between), axis=1)
                    loss = ops.mean(self.critic(fake) - self.critic(real))
                    loss += ops.mean((slopes - 1) ** 2)
                logs = self.descend(tape, loss, self.trainable_weights)
            return logs

    return Critic(critic=dense(5, 1)), {"x": VECTORS[0], "y": VECTORS[1]}


def graph_network():
    class OnMergedGraphs(keras.Model):
        def __init__(self):
            super().__init__()
            self.message, self.head = dense(4), dense(3)

        def call(self, graph):
            nodes, edges, owners = graph
            messages = self.message(ops.take(nodes, edges[:, 0], 0))
            nodes += ops.segment_sum(messages, edges[:, 1], ops.shape(nodes)[0])
            return self.head(ops.segment_sum(ops.tanh(nodes), owners, 2))

    class Graphs(keras.utils.PyDataset):
        def __len__(self):
            return 2

        def __getitem__(self, index):
            size = 5 + index
            graph = VECTORS[index, :size], WORDS[0, :9, :2] % size, np.arange(size) // 3
            return graph, CLASSES[index : index + 2]

    model = OnMergedGraphs()
    model.compile(sgd(), LOGITS, jit_compile=False)
    return model, {"x": Graphs()}


def fine_tuning():
    base = keras.Sequential([convolutions(), layers.BatchNormalization(), layers.MaxPool2D()])
    base.trainable = False
    model = keras.Sequential([keras.Input((4, 4, 1)), base, dense(3, shape=(2, 2, 1))])
    rate = keras.optimizers.schedules.CosineDecay(0.1, 4)
    model.compile(keras.optimizers.AdamW(rate, use_ema=True), LOGITS, jit_compile=False)
    return model, {"x": PICTURES, "y": CLASSES, "class_weight": {0: 3, 1: 1, 2: 0.5}}


PROGRAMS = [
    *(vae, cycle_gan, diffusion, siamese, simsiam, distiller, seq2seq, detector),
    *(mixture_of_experts, gradient_penalty, graph_network, fine_tuning),
]
