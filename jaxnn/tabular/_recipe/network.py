"""Defines the architecture, initialization and optimizer of one network in a tabular ensemble.

The params are a list with one dict per layer: first `TableFeatures`, which embeds the columns, and
then alternating `Dense` layers and activations. An activation's dict is empty. In the first dict,
"frequency" and "phase" define periodic features of the numbers, "table" holds the category
embeddings, and "gain" scales the columns.
"""

import itertools
from collections.abc import Sequence

import jax
import jax.numpy as jnp
import numpy as np
import optax

from jaxnn._core.types import Array, Optimizer, Params
from jaxnn._model.layer import Layer
from jaxnn._model.structure import abstract_params
from jaxnn.layers._activation import Activation
from jaxnn.layers._containers import Sequential
from jaxnn.layers._dense import Dense
from jaxnn.tabular._layers import TableFeatures
from jaxnn.tabular._recipe.data import TrainingData

_GAIN_LEARNING_RATE_FACTOR = 4.0  # The per-column gains of `TableFeatures` learn this much faster.


def make_network(input_layer: TableFeatures, hidden: tuple[int, ...], outputs: int) -> Sequential:
    """Returns `input_layer` followed by a multilayer perceptron with ReLU activations."""
    layers: list[Layer] = [input_layer]
    for sizes in itertools.pairwise([input_layer.out_features, *hidden, outputs]):
        layers += [Dense(*sizes), Activation("relu")]
    return Sequential(layers[:-1])


def init_params(
    data: TrainingData, model: Sequential, frequency_scale: float, fold: int, seed: Sequence[int]
) -> Params:
    """Returns one fold's initial params, sampled with NumPy to avoid a second of compilation."""
    rng = np.random.default_rng(seed)
    first, *rest = jax.tree.map(lambda a: np.zeros(a.shape), abstract_params(model))
    first["frequency"] = frequency_scale * rng.standard_normal(first["frequency"].shape)
    first["phase"] = rng.random(first["phase"].shape)
    # The last layer starts at zero, except in a linear model with embeddings. Embeddings start at
    # zero too, so there neither they nor the dense weight would ever get a gradient.
    is_linear_with_embeddings = len(rest) == 1 and first["table"].size
    for dense in filter(None, rest if is_linear_with_embeddings else rest[:-1]):
        weight = dense["weight"]
        dense["weight"] = rng.standard_normal(weight.shape) / len(weight) ** 0.5
    if data.num_classes:  # Start by predicting the class frequencies of the training rows.
        train_mask = data.scalings[fold].encoding.train_mask
        weights = data.weights if train_mask is None else data.weights * train_mask
        counts = np.bincount(data.y, weights, data.num_classes)
        rest[-1]["bias"] = np.log(counts / counts.sum() + 1 / len(data.y))
    return jax.tree.map(np.float32, [first, *rest])


def make_optimizer(rate: Array, decay: Array, start: Array, steps: Array) -> Optimizer:
    """Returns AdamW for one learning rate cycle: 15% linear warmup, then linear decay to 0.

    Args:
        rate: The peak learning rate.
        decay: The weight decay, for the dense weights, the embeddings and the per-column gains.
        start: The training step at which the cycle starts.
        steps: The number of training steps in the cycle.
    """

    def negative_learning_rate(step: Array) -> Array:
        progress = (step - start + 0.5) / steps
        return -rate * jnp.minimum(progress / 0.15, (1 - progress) / 0.85)

    def add_weight_decay(updates: Params, params: Params) -> Params:
        first = updates[0] | {"gain": _GAIN_LEARNING_RATE_FACTOR * updates[0]["gain"]}
        first["gain"] += decay * (1 + params[0]["gain"])  # The layer multiplies by 1 + gain.
        first["table"] += decay * params[0]["table"]
        rest = [
            update | {"weight": update["weight"] + decay * layer["weight"]} if update else update
            for update, layer in zip(updates[1:], params[1:], strict=True)
        ]
        return [first, *rest]

    return optax.chain(
        optax.scale_by_adam(b2=0.95),
        optax.stateless(add_weight_decay),
        optax.scale_by_schedule(negative_learning_rate),
    )
