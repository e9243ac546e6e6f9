"""Custom layers for tests, written as a user would write them, with public imports only.

Traits are the properties that a layer declares, such as processing each time step independently.
"""

import jax
import jax.numpy as jnp

import jaxnn
from jaxnn import Composite, Layer, Traits


class Wired(Composite):
    """A `Composite` whose `call` is the function `wiring(run, x)`."""

    pieces: tuple  # Pairs of a name and a sublayer.
    wiring: object

    def parts(self):
        return dict(self.pieces)

    def call(self, run, x):
        return self.wiring(run, x)


def wired(wiring, **parts):
    """Builds a `Composite` from the function `wiring(run, x)` and its named sublayers."""
    return Wired(tuple(parts.items()), wiring)


class Formula(Layer):
    """A layer without params that applies `function`, and declares `claims` as its traits."""

    function: object
    claims: Traits | None = None

    def traits(self):
        return self.claims

    def forward(self, params, state, x, context):
        return self.function(x), state


class MyDense(Layer):
    """A custom equivalent of `jaxnn.Dense`."""

    in_features: int
    out_features: int

    def init(self, key):
        return jaxnn.init_dense(key, self.in_features, self.out_features)

    def traits(self):
        return Traits(stepwise=True)

    def forward(self, params, state, x, context):
        return jaxnn.dense(params, x), state


class MyBatchNorm(Layer):
    """A custom equivalent of `jaxnn.BatchNorm`."""

    features: int

    def init(self, key):
        return jaxnn.init_batch_norm(self.features)[0]

    def init_state(self):
        return jaxnn.init_batch_norm(self.features)[1]

    def traits(self):
        return Traits(rowwise=None, stepwise=True, float32=True)

    def forward(self, params, state, x, context):
        return jaxnn.batch_norm(params, state, x, training=context.training, mask=context.mask)


class MyResidual(Layer):
    """A custom equivalent of `jaxnn.Residual`."""

    layer: Layer

    def init(self, key):
        return self.layer.init(key)

    def init_state(self):
        return self.layer.init_state()

    def parts(self):
        return {None: self.layer}

    def traits(self):
        return Traits(stepwise=True)

    def forward(self, params, state, x, context):
        y, state = context.run(None, self.layer, params, state, x)
        return x + y, state


class MyRepeat(Layer):
    """A custom equivalent of `jaxnn.Repeat`."""

    layer: Layer
    times: int

    def init(self, key):
        return jax.vmap(lambda i: self.layer.init(jax.random.fold_in(key, i)))(
            jnp.arange(self.times)
        )

    def init_state(self):
        return jax.vmap(self.layer.init_state, axis_size=self.times)()

    def parts(self):
        return {None: self.layer}

    def traits(self):
        return Traits(stepwise=True, stacked=1)

    def forward(self, params, state, x, context):
        def block(x, copy):
            block_params, block_state, i = copy
            y, block_state = context.child(i).run(None, self.layer, block_params, block_state, x)
            return y.astype(x.dtype), block_state

        copies = params, state, jnp.arange(self.times)
        return jax.lax.scan(block, x, copies, unroll=self.times <= 4)


class Gain(Layer):
    """A learned scale per feature. It declares no traits."""

    features: int

    def init(self, key):
        return {"gain": jnp.ones(self.features)}

    def forward(self, params, state, x, context):
        return x * jnp.expand_dims(params["gain"], range(x.ndim - 1)), state


class Neighbours(Layer):
    """A graph convolution on a ring whose nodes are the rows of the batch, so it mixes rows.

    Its gate starts at zero, so the mixing does not show at initialization.
    """

    claims: Traits | None = None

    def init(self, key):
        return {"gate": jnp.zeros(())}

    def traits(self):
        return self.claims

    def forward(self, params, state, x, context):
        return x + params["gate"] * (jnp.roll(x, 1, axis=0) + jnp.roll(x, -1, axis=0)), state
