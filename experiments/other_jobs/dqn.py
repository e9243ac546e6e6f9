"""DQN (Mnih et al., 2015) on a 6 x 6 grid with pits, with a target network and a replay buffer."""

import argparse
import collections

import jax
import jax.numpy as jnp
import numpy as np
import optax

import jaxnn

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--epochs", type=int, default=40)
args = parser.parse_args()

random, key = np.random.default_rng(0), jax.random.key(0)
GOAL, PITS, MOVES = 35, {8, 15, 19, 27, 28}, [(-1, 0), (1, 0), (0, -1), (0, 1)]
STARTS, CELLS = sorted(set(range(35)) - PITS), np.eye(36, dtype=np.float32)


def move(cell, action):
    row, column = np.clip(np.add(divmod(cell, 6), MOVES[action]), 0, 5)
    cell = 6 * row + column
    return cell, float(cell == GOAL) - float(cell in PITS), cell == GOAL or cell in PITS


network = jaxnn.mlp([36, 64, 4])


class Agent(jaxnn.Composite):
    def parts(self):
        return {"online": network, "target": jaxnn.Frozen(network)}

    def call(self, run, x):
        return {"values": run("online", x["cell"]), "next": run("target", x["next"]).max(axis=1)}


def loss(outputs, y):
    chosen = jnp.take_along_axis(outputs["values"], y["action"][:, None], axis=1)[:, 0]
    return jaxnn.huber_loss(chosen, y["reward"] + 0.9 * ~y["ended"] * outputs["next"])


def update_target(params, step):
    return params | {"target": optax.periodic_update(params["online"], params["target"], step, 50)}


params, buffer, policy = Agent().init(key), collections.deque(maxlen=5000), np.zeros(36, int)


def on_epoch(result):
    policy[:] = network.apply(result.params["online"], CELLS).argmax(axis=1)


def batches(epoch):
    """Before each step, the agent takes four moves of its own."""
    cell = random.choice(STARTS)
    while True:
        for _ in range(4):
            action = policy[cell] if random.random() < min(0.7, epoch / 20) else random.integers(4)
            after, reward, ended = move(cell, action)
            buffer.append((cell, action, after, reward, ended))
            cell = random.choice(STARTS) if ended else after
        drawn = [buffer[i] for i in random.integers(len(buffer), size=64)]
        cells, actions, afters, rewards, ends = map(np.array, zip(*drawn, strict=True))
        y = {"action": actions, "reward": rewards, "ended": ends}
        yield {"cell": CELLS[cells], "next": CELLS[afters]}, y


options = {"loss": loss, "after_step": update_target, "on_epoch": on_epoch, "prefetch": False}
options |= {"optimizer": optax.adam(3e-3), "epochs": args.epochs, "steps_per_epoch": 100}
jaxnn.fit_batches(Agent(), params, batches, key=key, **options)

# The fewest moves from each cell, by dynamic programming.
fewest = np.where(np.arange(36) == GOAL, 0, np.inf)
for _ in range(36):
    for cell in STARTS:
        fewest[cell] = 1 + min(fewest[move(cell, action)[0]] for action in range(4))
best = sum(fewest[move(cell, policy[cell])[0]] == fewest[cell] - 1 for cell in STARTS)
print(f"the policy takes a shortest way from {best} of {len(STARTS)} cells")
