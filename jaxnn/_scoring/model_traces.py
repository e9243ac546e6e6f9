"""Traces of a whole model. They are kept by shape, and answer many questions at no further cost."""

import contextlib
import dataclasses
from collections.abc import Hashable
from typing import NamedTuple

import jax
import numpy as np

from jaxnn._core import independence, padded, traces
from jaxnn._core.arrays import resized
from jaxnn._core.inputs import named
from jaxnn._core.outlines import by_outline
from jaxnn._core.types import Array, Inputs, Params, State
from jaxnn._layers.calls import Call, run_model
from jaxnn._layers.context import Context
from jaxnn._layers.param_checks import checked_state
from jaxnn._layers.protocol import Layer, Outputs
from jaxnn._layers.structure import promises


@jax.tree_util.register_static
@dataclasses.dataclass(frozen=True)
class Version:
    """Stands for what the user's functions compute now. Another version is traced afresh."""

    digest: Hashable = None


class Trained(NamedTuple):
    """All that a model needs besides its inputs."""

    params: Params
    state: State
    key: Array | None = None
    version: Version = Version()


class ModelTrace(NamedTuple):
    program: traces.Program  # Its inputs are the leaves of x, and then those of the `Trained`.
    outputs: Inputs  # Their outline.


def trace(model: Layer, trained: Trained, x: Inputs, *, training: bool = False) -> ModelTrace:
    """It raises if the params, state or inputs do not fit."""
    return _trace((model, training, None), trained, x)


def trace_at_rare_rows(
    model: Layer, trained: Trained, x: Inputs, *, training: bool
) -> tuple[ModelTrace, int]:
    """A trace in which the arrays that have rows can be told by their size, and that size."""
    rare = independence.rare_sizes((resized(x, 1), trained.params))[0]
    return _trace((model, training, rare), trained, resized(x, rare)), rare


@by_outline
def _trace(options: tuple[Layer, bool, int | None], trained: Trained, x: Inputs) -> ModelTrace:
    model, training, rare = options

    def trusting_traits(call: Call) -> Outputs:
        """A layer's traits hold for its first axis, so the rows must be there."""
        shapes = [np.shape(leaf)[1:] for leaf in jax.tree.leaves(call.x)]
        shapes += map(np.shape, jax.tree.leaves(call.params))
        elsewhere = rare and any(size and size % rare == 0 for shape in shapes for size in shape)
        trusted = promises(call.layer).ignores_masked_rows and not elsewhere
        with jax.named_scope(independence.TRUSTED) if trusted else contextlib.nullcontext():
            return call.run()

    def outputs(x: Inputs, trained: Trained) -> Inputs:
        state = checked_state(model, trained.params, trained.state)
        context = Context(key=trained.key, training=training, _intercept=trusting_traits)
        return run_model(model, trained.params, state, x, context)[0]

    return ModelTrace(*jax.make_jaxpr(outputs, return_shape=True)(x, trained))


def outputs_like(model: Layer, trained: Trained, x: Inputs) -> Inputs:
    """The outline of the model's outputs, which must have the rows of `x`."""
    outputs, rows = trace(model, trained, x).outputs, jax.tree.leaves(x)[0].shape[0]
    sizes = {getattr(padded.plain(entry), "shape", ())[:1] for _, entry in named("", outputs)}
    if () in sizes or (sizes != {(rows,)} and not promises(model).mixes_rows):
        raise ValueError(
            f"the model must return an array or a dict of them, with a row for each of the "
            f"{rows} rows of x, but gave {jax.tree.map(np.shape, outputs)}. If its rows interact "
            "by design, as the nodes of a graph do, give a layer Traits(rowwise=False)."
        )
    return outputs


def outputs_with_lengths(model: Layer, trained: Trained, x: Inputs) -> Inputs:
    """`outputs_like`, with the real lengths wherever they are simply those of an input."""
    outlines, structure = jax.tree.flatten(outputs_like(model, trained, x))
    inputs, sources = jax.tree.leaves(x), _passed_through(model, trained, x)
    known = jax.tree.unflatten(
        structure,
        [
            like if source is None else inputs[source]
            for source, like in zip(sources, outlines, strict=True)
        ],
    )
    return jax.tree.map(
        lambda like, real: (
            padded.Padded(like.values, real.lengths) if padded.is_padded(like) else like
        ),
        jax.tree.unflatten(structure, outlines),
        known,
        is_leaf=padded.is_padded,
    )


@by_outline
def _passed_through(model: Layer, trained: Trained, x: Inputs) -> list[int | None]:
    """For each leaf of the outputs, the leaf of `x` that it is, if it is one."""
    program, count = trace(model, trained, x).program, len(jax.tree.leaves(x))
    marks = [str(i) if i < count else None for i in range(len(program.in_avals))]
    copying = "convert_element_type", "copy"
    sources = traces.flow(
        program, marks, lambda name, marks, _: marks[0] if name in copying else None
    )
    return [None if source is None else int(source) for source in sources]
