"""The reference network, layer by layer, from the plain functions.

python experiments/basics/baseline.py [FILE]
"""

import sys

import jax
import numpy as np

import jaxnn

key = jax.random.key(0)
if len(sys.argv) > 1:
    table = jaxnn.read_table(sys.argv[1])  # The label is the last column.
    x, y, classes = table.x, table.y, len(table.classes)
else:
    x, y = jaxnn.datasets.spiral(key, samples=100, classes=3)
    classes = 3

# A layer's parameters are a plain dict: small random weights, and biases of zero.
key1, _, key2, _, key3 = jax.random.split(key, 5)  # The keys that `jaxnn baseline` uses.
dense1 = jaxnn.init_dense(key1, x.shape[1], 4, weight_init="small_uniform")
dense2 = jaxnn.init_dense(key2, 4, 4, weight_init="small_uniform")
dense3 = jaxnn.init_dense(key3, 4, classes, weight_init="small_uniform")

# dense is x @ weight + bias, and relu turns what is negative into zero.
hidden1 = jaxnn.relu(jaxnn.dense(dense1, x))
print("After the first ReLU:", np.asarray(hidden1[:5]), sep="\n")

hidden2 = jaxnn.relu(jaxnn.dense(dense2, hidden1))
print("After the second ReLU:", np.asarray(hidden2[:5]), sep="\n")

# The last layer gives each class a score, its logit. softmax turns them into probabilities.
logits = jaxnn.dense(dense3, hidden2)
probs = jaxnn.softmax(logits)
print("After softmax:", np.asarray(probs[:5]), sep="\n")

# A row's loss is -log of its true class's probability. Untrained, that is about log(classes).
print(f"loss: {jaxnn.categorical_cross_entropy(probs, y).mean():.6f}")

# These logits are so close that float32 probabilities tie, so accuracy reads the logits.
print(f"accuracy: {jaxnn.accuracy(logits, y):.6f}")
