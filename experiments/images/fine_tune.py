"""Learns five Fashion-MNIST classes, then the other five from 500 rows: head first, then all."""

import argparse

import fashion
import jax
import optax

import jaxnn

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--epochs", type=int, default=30)
args = parser.parse_args()

(x, y), (x_test, y_test) = fashion.load_flat()
few, test = (
    (x[y % 2 == 1][:500], y[y % 2 == 1][:500] // 2),
    (x_test[y_test % 2 == 1], y_test[y_test % 2 == 1] // 2),
)
block = [jaxnn.BatchNorm(256), jaxnn.Activation("relu")]
body = jaxnn.Sequential([jaxnn.Dense(784, 256), *block, jaxnn.Dense(256, 256), *block])
head, (init_key, head_key, key) = jaxnn.Dense(256, 5), jax.random.split(jax.random.key(0), 3)
model, frozen = jaxnn.Sequential([body, head]), jaxnn.Sequential([jaxnn.Frozen(body), head])


def train(model, params, state, data, rate, epochs):
    options = {"optimizer": optax.adamw(rate), "batch_size": 50, "state": state}
    return jaxnn.fit(model, params, *data, key=key, epochs=epochs, **options)


old = train(model, model.init(init_key), None, (x[y % 2 == 0], y[y % 2 == 0] // 2), 1e-3, 3)
first = train(frozen, [old.params[0], head.init(head_key)], old.state, few, 1e-2, args.epochs)
second = train(model, first.params, first.state, few, 3e-4, args.epochs)
before, after = ((run.params[0], run.state) for run in (old, first))
print(
    "the frozen body is unchanged:",
    jax.tree.all(jax.tree.map(jax.numpy.array_equal, before, after)),
)
for name, run in {"the head alone": first, "then everything": second}.items():
    print(f"{name}: {jaxnn.evaluate(model, run.params, *test, state=run.state)['accuracy']:.4f}")
