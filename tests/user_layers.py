"""Layers as a user would write them, with public imports only."""

import jax
import jax.numpy as jnp

import jaxnn
from jaxnn import Composite, Layer, Traits


class Wired(Composite):
    """Any parts, wired by any function."""

    pieces: tuple
    wiring: object

    def parts(self):
        return dict(self.pieces)

    def call(self, run, x):
        return self.wiring(run, x)


def wired(wiring, **parts):
    return Wired(tuple(parts.items()), wiring)


class Formula(Layer):
    function: object
    claims: Traits | None = None

    def traits(self):
        return self.claims

    def forward(self, params, state, x, context):
        return self.function(x), state


class MyDense(Layer):
    in_features: int
    out_features: int

    def init(self, key):
        return jaxnn.init_dense(key, self.in_features, self.out_features)

    def traits(self):
        return Traits(stepwise=True)

    def forward(self, params, state, x, context):
        return jaxnn.dense(params, x), state


class MyBatchNorm(Layer):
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
    """It has no traits."""

    features: int

    def init(self, key):
        return {"gain": jnp.ones(self.features)}

    def forward(self, params, state, x, context):
        return x * jnp.expand_dims(params["gain"], range(x.ndim - 1)), state


class Neighbours(Layer):
    """A graph convolution on a ring, with the nodes as rows. Its gate starts at zero."""

    claims: Traits | None = None

    def init(self, key):
        return {"gate": jnp.zeros(())}

    def traits(self):
        return self.claims

    def forward(self, params, state, x, context):
        return x + params["gate"] * (jnp.roll(x, 1, axis=0) + jnp.roll(x, -1, axis=0)), state
