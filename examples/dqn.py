"""A DQN learns to catch a falling ball, in a loop of its own that plays with the latest weights.

python examples/dqn.py
"""

from typing import Any

import keras
import numpy as np

import trainer

SIZE, GAMES, DISCOUNT = 5, 16, 0.9


def boards(row: int, balls: np.ndarray, paddles: np.ndarray) -> np.ndarray:
    return np.concatenate(np.eye(SIZE, dtype="float32")[[balls * 0 + row, balls, paddles]], 1)


def play(model: keras.Model, random: Any, exploring: float, games: int) -> list[Any]:
    """Each move's boards, actions, rewards, next boards and discounts. The last move scores."""
    balls, paddles = random.integers(0, SIZE, (2, games))
    moves = []
    for row in range(SIZE - 1):
        before, is_last = boards(row, balls, paddles), row == SIZE - 2
        best = model.predict_on_batch(before).argmax(1)
        actions = np.where(random.random(games) < exploring, random.integers(0, 3, games), best)
        paddles = np.clip(paddles + actions - 1, 0, SIZE - 1)
        rewards = is_last * np.where(paddles == balls, 1.0, -1.0)
        discounts = np.full(games, 0 if is_last else DISCOUNT)
        moves.append((before, actions, rewards, boards(row + 1, balls, paddles), discounts))
    return moves


def learn(rounds: int = 300, **flags: Any) -> float:
    """Returns the share of balls that the agent then catches."""
    keras.utils.set_random_seed(0)
    random, memory = np.random.default_rng(0), []
    layers = [keras.layers.Dense(64, "relu"), keras.layers.Dense(3)]
    model = keras.Sequential([keras.Input((3 * SIZE,)), *layers])
    model.compile(keras.optimizers.Adam(0.01), "huber")
    target = keras.models.clone_model(model)
    with trainer.distribute(model, **flags) as agent:
        for number in range(rounds):
            if number % 20 == 0:
                target.set_weights(model.get_weights())
            memory += play(model, random, max(0.2, 1 - number / 100), GAMES)
            recalled = [memory[n] for n in random.integers(0, len(memory), 16)]
            before, actions, rewards, after, discounts = map(
                np.concatenate, zip(*recalled, strict=True)
            )
            wanted = np.array(model.predict_on_batch(before))
            best_after = target.predict_on_batch(after).max(1)
            wanted[np.arange(len(actions)), actions] = rewards + discounts * best_after
            agent.train_on_batch(before, wanted)
    return float(np.mean(play(model, random, 0, 1000)[-1][2] > 0))


if __name__ == "__main__":
    print(f"It catches {learn(towers=2):.0%} of the balls. Random moves catch {1 / SIZE:.0%}.")
