"""A user's script. pyright must flag each line of `mistakes`, and no other line."""

from typing import assert_type

import jax
import jax.numpy as jnp
import numpy as np
import optax

import jaxnn
from jaxnn import Composite, Context, Dense, Layer, Padded, PartRunner
from jaxnn.activations import relu
from jaxnn.layers import dense, init_dense
from jaxnn.losses import softmax_cross_entropy
from jaxnn.metrics import accuracy
from jaxnn.typing import OutputsAndState, Params, State


class Gated(Composite):
    width: int

    def parts(self) -> dict[str, Dense]:
        return {"value": Dense(2, self.width), "gate": Dense(2, self.width)}

    def call(self, run: PartRunner, points: jax.Array) -> jax.Array:
        return run("value", points) * jaxnn.sigmoid(run("gate", points))


class Scale(Layer):
    factor: float = 2.0

    def forward(
        self, params: Params, state: State, x: jax.Array, context: Context
    ) -> OutputsAndState:
        context.log("mean", x.mean())
        return self.factor * x, state


key = jax.random.key(0)
x, y = jaxnn.datasets.spiral(key, samples=4)
sequences = jaxnn.pad([np.ones((3, 2)), np.ones((1, 2))])

layer_params = init_dense(key, 2, 3, weight_init=("orthogonal", 0.1))
logits = assert_type(relu(dense(layer_params, x)), jax.Array)
assert_type(dense(layer_params, np.ones((4, 2))), jax.Array)
assert_type(dense(layer_params, [[1.0, 2.0]]), jax.Array)
hidden = assert_type(jaxnn.gelu(dense(layer_params, sequences), approximate=False), Padded)
assert_type(2 * hidden + hidden, Padded)
assert_type(jaxnn.layer_norm(jaxnn.init_layer_norm(3), hidden), Padded)
pooled = assert_type(jaxnn.global_pool(hidden, "mean"), jax.Array)
longest = int(hidden.lengths.max())
loss = assert_type(softmax_cross_entropy(logits, y), jax.Array).mean()
score = float(assert_type(accuracy(logits, y), jax.Array))
grads = jax.grad(lambda p: jaxnn.squared_error(dense(p, x), jnp.zeros((12, 3))).mean())(
    layer_params
)

model = jaxnn.Sequential([Gated(4), Scale(), jaxnn.Activation("relu"), Dense(4, 3)])
named = jaxnn.Sequential({"body": jaxnn.mlp([2, 4], activation="tanh"), "head": Dense(4, 3)})
first_params = model.layers[0].init(key)
result = jaxnn.fit(
    model,
    model.init(key),
    x,
    y,
    key=key,
    epochs=2,
    optimizer=optax.adamw(1e-2),
    loss=softmax_cross_entropy,
    validation=(x, y),
    metrics=["accuracy"],
    on_epoch=lambda so_far: so_far.history["loss"][-1],
)
final_loss = float(result.history["loss"][-1])
scores = jaxnn.evaluate(model, result.params, x, y)
final_accuracy = float(scores["accuracy"])
jaxnn.save("model.safetensors", named, named.init(key))
predictions = jaxnn.predict(named, jaxnn.load("model.safetensors").params, x).argmax(axis=-1)
version = assert_type(jaxnn.__version__, str)


def mistakes() -> None:
    params = model.init(key)
    jaxnn.fit(model, params, x, y, key=key, epoch=3)  # Mistake: a misspelt option
    jaxnn.fit(model, params, x, y, epochs=3)  # Mistake: no key
    jaxnn.fit(model, params, x, y, key=0, epochs=3)  # Mistake: a seed for a key
    jaxnn.fit(model, params, x, y, key=key, epochs="3")  # Mistake
    jaxnn.fit(model, params, x, y, key=key, epochs=3, optimizer=optax.adam)  # Mistake: not called
    jaxnn.fit(model, params, x, y, key=key, epochs=3, loss="mse")  # Mistake
    jaxnn.fit_batches(model, params, [(x, y)], key=key, epochs=1, batch_size=4)  # Mistake: of fit
    jaxnn.fit_batches(model, params, [(x, y)], epochs=1)  # Mistake: no key
    jaxnn.sweep(model, x, y, key=key, epochs=1, patients=2)  # Mistake
    jaxnn.sweep(model, x, y, epochs=1)  # Mistake: no key
    print(result.parms)  # Mistake
    print(scores.accuracy)  # Mistake: it is a dict
    jaxnn.evaluate(model, params, x, y, metric="accuracy")  # Mistake
    jaxnn.Dnese(2, 3)  # Mistake
    jaxnn.hub.lod("gpt2")  # Mistake
    Dense(2)  # Mistake: no output width
    Dense(2, 3, bias=False)  # Mistake: the option is use_bias
    Dense(2, 3.5)  # Mistake
    Dense(2, 3, weight_init="he")  # Mistake
    Gated(widht=4)  # Mistake
    jaxnn.Activation("rleu")  # Mistake
    jaxnn.mlp([2, 3], activation="ReLU")  # Mistake
    jaxnn.Conv(1, 8, (3, 3), padding="smae")  # Mistake
    jaxnn.GlobalPool("average")  # Mistake
    jaxnn.Sequential([Dense, Dense(2, 3)])  # Mistake: a class for a layer
    jaxnn.Sequential(Dense(2, 3))  # Mistake: no list
    jaxnn.Sequential([], _names=())  # Mistake: a private field
    model.init(0)  # Mistake: a seed for a key
    dense(x, layer_params)  # Mistake: swapped arguments
    print(dense(layer_params, x).lengths)  # Mistake: an array has no lengths
    dense(layer_params, sequences).mean(axis=1)  # Mistake: it would count the padding
    jaxnn.leaky_relu(x, slope=0.1)  # Mistake
    jaxnn.f1_score(logits, y, average="mean")  # Mistake
    softmax_cross_entropy(logits)  # Mistake: no labels
