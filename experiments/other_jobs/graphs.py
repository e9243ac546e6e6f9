"""Graph convolutions: the nodes of one graph of communities, and a flat batch of small graphs."""

import jax
import jax.numpy as jnp
import numpy as np
import optax

import jaxnn

random, key = np.random.default_rng(0), jax.random.key(0)


class GraphNetwork(jaxnn.Composite):
    """Two rounds in which each node hears the sum, or the mean, of its neighbours."""

    features: int
    classes: int
    whole_graphs: bool

    def parts(self):
        sizes = {"first": (2 * self.features, 32), "second": (64, 32), "head": (32, self.classes)}
        return {name: jaxnn.Dense(*size) for name, size in sizes.items()}

    def traits(self):
        return jaxnn.Traits(rowwise=False)

    def call(self, run, x):
        nodes, (senders, receivers) = x["nodes"], x["edges"].T
        degrees = jnp.zeros((len(nodes), 1)).at[receivers].add(1)
        for name in ("first", "second"):
            heard = jax.ops.segment_sum(nodes[senders], receivers, len(nodes))
            heard = heard if self.whole_graphs else heard / jnp.maximum(degrees, 1)
            nodes = jaxnn.relu(run(name, jnp.concatenate([nodes, heard], axis=1)))
        if self.whole_graphs:
            nodes = jax.ops.segment_sum(nodes, x["graph"], len(x["sizes"])) / x["sizes"][:, None]
        return run("head", nodes)


# 2,000 nodes in 4 communities, of which a tenth have a label. Their features are mostly noise.
community = random.integers(4, size=2000)
linked = random.random((2000, 2000)) < np.where(community[:, None] == community, 0.016, 0.001)
features = np.eye(4, 16)[community] + random.normal(size=(2000, 16))
graph = {"nodes": features, "edges": np.argwhere(np.triu(linked, 1) | np.triu(linked, 1).T)}
labelled = random.random(2000) < 0.1
options = {"key": key, "optimizer": optax.adam(0.01)}
for name, model, x in [
    ("graph network", GraphNetwork(16, 4, False), graph),
    ("MLP on the features", jaxnn.mlp([16, 32, 32, 4]), features),
]:
    run = jaxnn.fit(model, model.init(key), x, community, weights=labelled, epochs=60, **options)
    metrics = jaxnn.evaluate(model, run.params, x, community, weights=~labelled)
    print(f"{name}: accuracy {metrics['accuracy']:.3f} on the unlabelled nodes")


def trees(count):
    """Graphs of 6 to 12 nodes, end to end. Class 0 is a path, and class 1 has a fork."""
    labels, sizes, edges, first = (
        random.integers(2, size=count),
        random.integers(6, 13, count),
        [],
        0,
    )
    for label, size in zip(labels, sizes, strict=True):
        parents = np.arange(size - 1)
        parents[-1] = random.integers(1, size - 2) if label else parents[-1]
        edges += [first + np.column_stack([parents, np.arange(1, size)])]
        first += size
    edges = np.concatenate(edges)
    x = {"nodes": np.ones((first, 1)), "edges": np.concatenate([edges, edges[:, ::-1]])}
    return x | {"graph": np.arange(count).repeat(sizes), "sizes": sizes}, labels


model = GraphNetwork(1, 2, True)
run = jaxnn.fit(model, model.init(key), *trees(200), epochs=150, **options)
accuracy = jaxnn.evaluate(model, run.params, *trees(1000))["accuracy"]
print(f"a flat batch of small graphs: accuracy {accuracy:.3f} on new ones")
