"""Regression with the same `fit`: only the loss differs.

python experiments/basics/sine.py
"""

import jax
import optax

import jaxnn

NOISE, EPOCHS = 0.1, 2000
data_key, split_key, init_key, fit_key = jax.random.split(jax.random.key(0), 4)
(x, y), (x_test, y_test) = jaxnn.split(split_key, *jaxnn.datasets.sine(data_key, noise=NOISE))
scaler = jaxnn.fit_scaler(x)
x, x_test = jaxnn.standardize(scaler, x), jaxnn.standardize(scaler, x_test)

model = jaxnn.mlp([1, 64, 64, 1], activation="tanh")
adam = optax.adam(optax.cosine_decay_schedule(0.01, EPOCHS))
loss = jaxnn.squared_error
params = model.init(init_key)
run = jaxnn.fit(model, params, x, y, key=fit_key, optimizer=adam, epochs=EPOCHS, loss=loss)

error = jaxnn.evaluate(model, run.params, x_test, y_test, loss=loss)["loss"] ** 0.5
print(f"held-out root mean squared error: {error:.4f}, with noise of {NOISE}")
