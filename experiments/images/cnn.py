"""Two convolutions on Fashion-MNIST."""

import argparse

import fashion
import jax
import optax

import jaxnn

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--epochs", type=int, default=5)
args = parser.parse_args()

(x, y), (x_test, y_test) = jaxnn.datasets.mnist(fashion.FOLDER)
x, x_test = ((a - x.mean()) / x.std() for a in (x, x_test))
relu, pool = jaxnn.Activation("relu"), jaxnn.MaxPool((2, 2))
body = [jaxnn.Conv(1, 32, (3, 3)), pool, relu, jaxnn.Conv(32, 64, (3, 3)), pool, relu]
head = [jaxnn.Flatten(), jaxnn.Dense(7 * 7 * 64, 128), relu, jaxnn.Dense(128, 10)]
model, epochs, batch = jaxnn.Sequential(body + head), args.epochs, 120

rate = optax.cosine_onecycle_schedule(epochs * len(x) // batch, 3e-3)
options = {"optimizer": optax.adamw(rate, weight_decay=0.1), "epochs": epochs, "batch_size": batch}
init_key, fit_key = jax.random.split(jax.random.key(0))
run = jaxnn.fit(model, model.init(init_key), x, y, key=fit_key, **options)
print(f"test accuracy: {jaxnn.evaluate(model, run.params, x_test, y_test)['accuracy']:.4f}")
