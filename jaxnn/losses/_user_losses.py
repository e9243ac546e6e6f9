"""Runs a loss that the user wrote, so that neither padding nor rows of weight 0 can reach it.

A loss that computes each step alone, by its traits or by proof, gets plain arrays. Any other gets
each `Padded` as it is. Either way a term with a value for each step comes back as a `Padded`.
"""

import functools
import itertools
from collections.abc import Callable, Iterator, Mapping

import jax
import jax.numpy as jnp
import numpy as np

from jaxnn._core import jaxprs, masked_rows, padded, proof, sums
from jaxnn._core.arrays import (
    abstract_like,
    abstract_with_rows,
    append_axes,
    is_float,
    nan_where,
    upcast,
)
from jaxnn._core.errors import explain_padded_errors
from jaxnn._core.padded import Padded
from jaxnn._core.types import AnyArray, Array, Inputs, Loss, PyTree, Shape
from jaxnn._model.traits import function_traits

Terms = dict[str, Inputs]  # By name. Each is an array or a `Padded`.
# For each term of a stepwise loss: the entries, among outputs and targets, whose steps it has.
Steps = dict[str, list[int]]
_MOST_READINGS = 4  # For each number of plain arrays that are taken to have steps.


def call_checked(loss: Loss, outputs: Inputs, targets: Inputs) -> Terms:
    """What the loss gives for exactly these arguments, once that is checked."""
    with explain_padded_errors():
        result = loss(outputs, targets)
    by_name = dict(result) if isinstance(result, Mapping) else {"loss": result}
    if not by_name or not all(isinstance(name, str) for name in by_name):
        raise ValueError(f"a loss that gives a dict needs terms by name, but gave {list(by_name)}.")
    output_shapes = [np.shape(entry) for entry in padded.leaves(outputs)]
    for shape in map(np.shape, by_name.values()):
        if not any(
            shape == full[: len(shape)] and (shape or len(full) < 2) for full in output_shapes
        ):
            raise ValueError(
                "a loss must give one value for each row, but for outputs of shape "
                f"{', '.join(map(str, output_shapes))} it gave shape {shape}. Leave the mean over "
                "rows to jaxnn, and do not broadcast the targets."
            )
    return {name: jax.tree.map(jnp.asarray, term) for name, term in by_name.items()}


def terms(loss: Loss, outputs: Inputs, targets: Inputs, live: Array | None = None) -> Terms:
    """The loss's terms, in which no entry that is padding or not `live` causes a NaN."""
    steps = steps_of_terms(loss, outputs, targets)
    if steps is None:
        return call_checked(loss, *_without_dead(loss, outputs, targets, live))
    entries, structure = jax.tree.flatten((outputs, targets), is_leaf=padded.is_padded)
    arrays, outputs_count = padded.strip_lengths(entries), len(padded.leaves(outputs))
    for sources in steps.values():
        for i in sources:
            # A real step stands in for the padding, which plain targets may fill with anything.
            owner = entries[i] if padded.is_padded(entries[i]) else _sequences(entries, sources)[-1]
            arrays[i] = masked_rows.replace_masked(arrays[i], _live_steps(owner, live))
    outputs, targets = jax.tree.unflatten(structure, arrays)
    values = call_checked(loss, *_without_dead(loss, outputs, targets, live))

    def with_lengths(term: Array, sources: list[int]) -> Inputs:
        of_outputs = _sequences(entries, [i for i in sources if i < outputs_count])
        of_targets = _sequences(entries, [i for i in sources if i >= outputs_count])
        return _with_lengths(term, of_outputs, of_targets)

    return {name: with_lengths(term, steps[name]) for name, term in values.items()}


def _sequences(entries: list[Inputs], chosen: list[int]) -> list[Padded]:
    return [entries[i] for i in chosen if padded.is_padded(entries[i])]


def _live_steps(sequence: Padded, live: Array | None) -> Array:
    if live is not None:
        live = masked_rows.row_mask_for(sequence.real_steps, live)
    return jnp.asarray(sums.mask_weights(sequence.real_steps, live))


def _with_lengths(term: Array, of_outputs: list[Padded], of_targets: list[Padded]) -> Inputs:
    """Labels may end before their sequence does. Any other difference in length gives NaN."""
    if not (of_outputs or of_targets):
        return term
    term = upcast(term)
    for first, *others in filter(None, (of_outputs, of_targets)):
        for other in others:
            term = padded.nan_rows(term, other.lengths != first.lengths)
    if of_outputs and of_targets:
        term = nan_where(term, append_axes(~of_outputs[0].real_steps, term.ndim))
    return Padded(term, (of_targets or of_outputs)[0].lengths)


def steps_of_terms(loss: Loss, outputs: Inputs, targets: Inputs) -> Steps | None:
    """None unless there is padding, and the loss is declared or proven to be stepwise."""
    entries = padded.leaves((outputs, targets))
    if not padded.has_padding(entries):
        return None
    for chosen, arguments in with_symbolic_steps((outputs, targets)):
        proven = proof.prove_stepwise(functools.partial(call_checked, loss), arguments)
        axes = [proof.time_axes(term) for term in jax.tree.leaves(proven and proven.results)]
        if proven and all(each in ([], [1]) for each in axes):
            reached = [jaxprs.depends_on(proven.program, [i]) for i in chosen]
            sources = (
                [i for i, terms in zip(chosen, reached, strict=True) if terms[n]]
                if has_steps
                else []
                for n, has_steps in enumerate(axes)
            )
            steps = dict(zip(sorted(proven.results), sources, strict=True))
            return {name: _with_a_sequence(entries, each) for name, each in steps.items()}
    traits = function_traits(loss)
    if traits is None or not traits.stepwise:
        return None
    shapes = jax.eval_shape(
        functools.partial(call_checked, loss),
        *abstract_like(padded.strip_lengths((outputs, targets))),
    )
    return {
        name: _with_a_sequence(entries, _entries_with(entries, {term.shape[:2]}))
        for name, term in shapes.items()
    }


def _entries_with(entries: list[Inputs], steps: set[Shape]) -> list[int]:
    return [i for i, entry in enumerate(entries) if entry.ndim > 1 and entry.shape[:2] in steps]


def _with_a_sequence(entries: list[Inputs], sources: list[int]) -> list[int]:
    """Plain arrays have no padding of their own, so a `Padded` must be among a term's sources."""
    return sources if _sequences(entries, sources) else []


def with_symbolic_steps(arguments: PyTree) -> Iterator[tuple[list[int], PyTree]]:
    """Plain outlines to prove a function of these arguments on, and the entries that have steps.

    A plain array beside a `Padded` may have an entry for each step, or just as many by chance. Only
    the true reading can be traced, since a symbolic size equals no other.
    """
    entries, structure = jax.tree.flatten(abstract_like(arguments), is_leaf=padded.is_padded)
    sequences = [i for i, entry in enumerate(entries) if padded.is_padded(entry)]
    fitting = _entries_with(entries, {entries[i].shape[:2] for i in sequences})
    steps, others = proof.symbolic_length(arguments), [i for i in fitting if i not in sequences]
    for count in range(len(others), -1, -1):
        for some in itertools.islice(itertools.combinations(others, count), _MOST_READINGS):
            chosen = sorted([*sequences, *some])
            arrays = [
                padded.abstract_with_length(array, steps) if i in chosen else array
                for i, array in enumerate(padded.strip_lengths(entries))
            ]
            yield chosen, jax.tree.unflatten(structure, arrays)


def keeps_rows_apart(
    loss: Loss, outputs: Inputs, targets: Inputs, piece: int, *, derivatives: bool = True
) -> bool:
    """Whether the loss is declared or proven to give `piece` rows what it gives them among all."""
    if traits := function_traits(loss):
        return traits.rowwise is True
    sizes = {leaf.shape[:1] for leaf in jax.tree.leaves((outputs, targets))}
    is_stepwise = steps_of_terms(loss, outputs, targets) is not None
    arguments = padded.strip_lengths((outputs, targets)) if is_stepwise else (outputs, targets)

    def trace(rows: int) -> jaxprs.AnyJaxpr:
        return jax.make_jaxpr(functools.partial(call_checked, loss))(
            *abstract_with_rows(arguments, rows)
        )

    rows = jax.tree.leaves(outputs)[0].shape[0]
    return len(sizes) == 1 and proof.prove_rowwise(trace, rows, piece, derivatives=derivatives)


def axes_kept_apart(loss: Loss, shape: Shape, outputs: Inputs, targets: Inputs) -> int:
    """Along how many of the leading axes of `shape` the loss treats each entry alone."""
    if not shape or not keeps_rows_apart(loss, outputs, targets, 2):
        return 0
    traits, arguments = function_traits(loss), abstract_like((outputs, targets))
    if padded.has_padding(arguments):
        return 2 if len(shape) > 1 and steps_of_terms(loss, outputs, targets) else 1

    def keeps_apart(axis: int) -> bool:
        def symbolic(leaf: AnyArray) -> AnyArray:
            has_axis = leaf.shape[: axis + 1] == shape[: axis + 1]
            return padded.abstract_with_length(leaf, steps, axis) if has_axis else leaf

        steps = proof.symbolic_length(arguments)
        proven = proof.prove_stepwise(
            functools.partial(call_checked, loss), jax.tree.map(symbolic, arguments)
        )
        return bool(proven and all(proof.time_axes(t) == [axis] for t in proven.results.values()))

    apart = 2 if traits and traits.stepwise else 1
    while apart < len(shape) and keeps_apart(apart):
        apart += 1
    return min(apart, len(shape))


def _without_dead(
    loss: Loss, outputs: Inputs, targets: Inputs, live: Array | None
) -> tuple[Inputs, Inputs]:
    """The loss's arguments, in which no entry of weight 0 can cause a NaN.

    Where the loss keeps entries apart, a live one stands in for each dead one. Elsewhere a live
    entry's loss may read a dead one, so only what is unusable is replaced.
    """
    if live is None:
        return outputs, targets
    apart = axes_kept_apart(loss, live.shape, outputs, targets)
    if apart or not live.ndim:
        coarse = live.any(axis=tuple(range(apart, live.ndim)))
        outputs, targets = (
            masked_rows.replace_masked_in_tree(side, coarse) for side in (outputs, targets)
        )
        outputs, targets = masked_rows.mask_gradient(coarse, (outputs, targets))

    def usable(tree: Inputs, is_usable: Callable[[Array], Array]) -> Inputs:
        return jax.tree.map(lambda a: masked_rows.replace_invalid_entries(a, live, is_usable), tree)

    if apart < live.ndim:
        outputs, targets = usable(outputs, _is_output), usable(targets, _is_target)
    return padded.zero_padding((outputs, targets))


def _is_output(output: Array) -> Array:
    return output < jnp.inf if is_float(output) else jnp.ones_like(output, bool)  # -inf is a mask.


def _is_target(target: Array) -> Array:
    return jnp.isfinite(target) if is_float(target) else target >= 0
