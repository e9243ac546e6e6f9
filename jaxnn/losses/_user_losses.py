"""Runs a user's loss function so that padding and masked rows cannot affect its results.

A row is one example of a batch, and a masked row has weight 0. Padding is marked by `Padded`,
which holds sequences padded to one length together with their true lengths. Both may contain
anything, including NaN, and multiplying by a weight of 0 afterwards would not remove a NaN. So
they are replaced by valid data before the loss is called.

What can be replaced depends on whether the loss is rowwise (independent across rows) and stepwise
(independent across time steps). A loss may declare this in its `traits` attribute. Otherwise the
`proof` module tries to prove it from the loss's jaxpr. A stepwise loss is called with plain arrays,
and any other loss gets each `Padded` unchanged. In both cases, a result with one value per time
step is returned as a `Padded`. A loss returns one array or a dict of arrays, called its terms.
"""

import functools
import itertools
from collections.abc import Callable, Iterator, Mapping
from typing import TypeAlias

import jax
import jax.numpy as jnp
import numpy as np

from jaxnn._core import jaxprs, masked_rows, padded, proof, sums
from jaxnn._core.arrays import (
    abstract_like,
    abstract_with_rows,
    append_axes,
    is_complex,
    is_float,
    nan_where,
    require_real_loss,
    upcast,
)
from jaxnn._core.errors import LossShapeError, explain_padded_errors
from jaxnn._core.padded import Padded
from jaxnn._core.types import Array, Inputs, Loss, PyTree, Shape
from jaxnn._model.traits import function_traits

# The named results of a loss, each an array or a `Padded`. A lone result is named "loss".
Terms: TypeAlias = dict[str, Inputs]
# A leaf of `(outputs, targets)`. A `Padded` counts as one leaf.
Leaf: TypeAlias = Array | Padded
# For each term of a stepwise loss, the indices of the leaves that its time axis comes from. The
# list is empty for a term with no time axis.
TimeSources: TypeAlias = dict[str, list[int]]

# A guess of `guess_time_axes` is a subset of the leaves. It yields at most this many subsets of
# each size, since each one costs a trace.
_MAX_GUESSES_PER_SIZE = 4


def call_checked(loss: Loss, outputs: Inputs, targets: Inputs) -> Terms:
    """Calls the loss on exactly these arguments, and checks that it returns per-row values."""
    with explain_padded_errors():
        result = loss(outputs, targets)
    terms = dict(result) if isinstance(result, Mapping) else {"loss": result}
    if not terms or not all(isinstance(name, str) for name in terms):
        raise ValueError(
            "a loss that returns a dict needs at least one term, and strings as keys, but the keys "
            f"are {list(terms)}."
        )
    output_shapes = [np.shape(leaf) for leaf in padded.leaves(outputs)]
    for shape in map(np.shape, terms.values()):
        if not any(_is_per_row_shape(shape, output_shape) for output_shape in output_shapes):
            raise LossShapeError(
                "a loss must give one value for each row, but for outputs of shape "
                f"{', '.join(map(str, output_shapes))} it gave shape {shape}. Leave the mean over "
                "rows to jaxnn, and do not broadcast the targets."
            )
    terms = {
        name: jax.tree.map(jnp.asarray, padded.raise_if_mismatched(term))
        for name, term in terms.items()
    }
    for name, term in terms.items():
        require_real_loss("the loss" if name == "loss" else f"the loss's term {name!r}", term)
    return terms


def select_term(loss: Loss, name: str) -> Loss:
    """Returns a loss with only the term `name`, whose independence is judged without the others."""

    def one_term(outputs: Inputs, targets: Inputs) -> Terms:
        return {name: call_checked(loss, outputs, targets)[name]}

    # Independence that is declared for the whole loss holds for each term. Its absence does not.
    if (traits := function_traits(loss)) and traits.rowwise is True:
        vars(one_term)["traits"] = traits
    return one_term


def _is_per_row_shape(term_shape: Shape, output_shape: Shape) -> bool:
    """Returns whether a term's shape is a prefix of the outputs' shape that keeps the batch."""
    if term_shape == ():
        return len(output_shape) < 2  # A scalar is valid only for a single, unbatched example.
    return term_shape == output_shape[: len(term_shape)]


def compute_terms(loss: Loss, outputs: Inputs, targets: Inputs, mask: Array | None = None) -> Terms:
    """Returns the loss's terms, computed so that padding and masked data cannot cause a NaN.

    `mask` is True at the rows or time steps with nonzero weight. None masks nothing.
    """
    time_sources = find_time_sources(loss, outputs, targets)
    if time_sources is None:
        return call_checked(loss, *_replace_masked_data(loss, outputs, targets, mask))

    # The loss is stepwise, so it gets plain arrays. Fill their padding with a copy of a valid time
    # step. Plain targets need this too, since they may hold anything where the outputs are padded.
    leaves, treedef = jax.tree.flatten((outputs, targets), is_leaf=padded.is_padded)
    arrays, num_output_leaves = padded.strip_lengths(leaves), len(padded.leaves(outputs))
    for sources in time_sources.values():
        for i in sources:
            is_padded = isinstance(leaves[i], Padded)
            sequence = leaves[i] if is_padded else _select_padded(leaves, sources)[-1]
            arrays[i] = masked_rows.replace_masked(arrays[i], _mask_time_steps(sequence, mask))
    outputs, targets = jax.tree.unflatten(treedef, arrays)
    terms = call_checked(loss, *_replace_masked_data(loss, outputs, targets, mask))

    for name, term in terms.items():
        sources = time_sources[name]
        padded_outputs = _select_padded(leaves, [i for i in sources if i < num_output_leaves])
        padded_targets = _select_padded(leaves, [i for i in sources if i >= num_output_leaves])
        terms[name] = _attach_lengths(term, padded_outputs, padded_targets)
    return terms


def _select_padded(leaves: list[Leaf], indices: list[int]) -> list[Padded]:
    """Returns the `Padded` leaves among those at `indices`."""
    selected = [leaves[i] for i in indices]
    return [leaf for leaf in selected if isinstance(leaf, Padded)]


def _mask_time_steps(sequence: Padded, mask: Array | None) -> Array:
    """Returns a mask that is True at the time steps that are neither padding nor masked."""
    if mask is not None:
        mask = masked_rows.reduce_mask_to_match(sequence.real_steps, mask)
    # `real_steps` is False in the padding. On booleans, `apply_mask` is a logical and.
    return jnp.asarray(sums.apply_mask(sequence.real_steps, mask))


def _attach_lengths(
    term: Array, padded_outputs: list[Padded], padded_targets: list[Padded]
) -> Array | Padded:
    """Gives a term the lengths of its padded targets, or if it has none, of its padded outputs.

    Targets may be shorter than their outputs. Any other difference in length gives NaN.
    """
    if not (padded_outputs or padded_targets):
        return term
    term = upcast(term)
    for sequences in (padded_outputs, padded_targets):
        for other in sequences[1:]:
            term = padded.nan_rows(term, other.lengths != sequences[0].lengths)
    if padded_outputs and padded_targets:
        term = nan_where(term, append_axes(~padded_outputs[0].real_steps, term.ndim))
    return Padded(term, (padded_targets or padded_outputs)[0].lengths)


def _replace_masked_data(
    loss: Loss, outputs: Inputs, targets: Inputs, mask: Array | None
) -> tuple[Inputs, Inputs]:
    """Returns the loss's arguments, changed so that no masked row or time step can cause a NaN.

    Along the axes where the loss is independent, masked data is overwritten with a copy of
    unmasked data. Along other axes, the loss at an unmasked position may read a masked position,
    so only invalid values such as NaN are replaced.
    """
    if mask is None:
        return outputs, targets
    num_independent = count_independent_axes(loss, mask.shape, outputs, targets)
    if num_independent > 0 or mask.ndim == 0:
        leading_mask = mask.any(axis=tuple(range(num_independent, mask.ndim)))
        outputs = masked_rows.replace_masked_in_tree(outputs, leading_mask)
        targets = masked_rows.replace_masked_in_tree(targets, leading_mask)
        outputs, targets = masked_rows.mask_gradient(leading_mask, (outputs, targets))

    def replace_invalid(tree: Inputs, is_valid: Callable[[Array], Array]) -> Inputs:
        return jax.tree.map(lambda a: masked_rows.replace_invalid_entries(a, mask, is_valid), tree)

    if num_independent < mask.ndim:
        outputs = replace_invalid(outputs, _is_valid_output)
        targets = replace_invalid(targets, _is_valid_target)
    return padded.zero_padding((outputs, targets))


def _is_valid_output(output: Array) -> Array:
    # NaN and +inf are invalid. A logit of -inf is valid, since it masks out a class.
    if is_complex(output):
        return jnp.isfinite(output)
    return output < jnp.inf if is_float(output) else jnp.ones_like(output, bool)


def _is_valid_target(target: Array) -> Array:
    return jnp.isfinite(target) if is_float(target) else target >= 0


def find_time_sources(loss: Loss, outputs: Inputs, targets: Inputs) -> TimeSources | None:
    """Returns which leaves of the arguments each term of a stepwise loss gets its time axis from.

    Returns None if no argument is padded, or the loss is neither proven nor declared stepwise.
    """
    leaves = padded.leaves((outputs, targets))
    if not padded.has_padding(leaves):
        return None
    time_sources = _prove_time_sources(loss, outputs, targets)
    if time_sources is None:
        traits = function_traits(loss)
        if traits is None or not traits.stepwise:
            return None
        time_sources = _match_time_sources_by_shape(loss, outputs, targets)
    # Plain arrays carry no lengths, so a term is padded only if a `Padded` is among its sources.
    return {
        name: sources if _select_padded(leaves, sources) else []
        for name, sources in time_sources.items()
    }


def _prove_time_sources(loss: Loss, outputs: Inputs, targets: Inputs) -> TimeSources | None:
    """Reads the time sources from the loss's jaxpr. Returns None if it is not proven stepwise."""
    for leaves_with_time, arguments in guess_time_axes((outputs, targets)):
        proven = proof.prove_stepwise(functools.partial(call_checked, loss), arguments)
        if proven is None:
            continue
        names = sorted(proven.results)  # The order of the jaxpr's results.
        time_axes = [proof.time_axes(term) for term in jax.tree.leaves(proven.results)]
        if not all(axes in ([], [1]) for axes in time_axes):
            continue  # A term has its time axis somewhere other than axis 1.
        # `reaches[i][n]` is whether term number `n` depends on leaf number `i`.
        reaches = {i: jaxprs.depends_on(proven.jaxpr, [i]) for i in leaves_with_time}
        time_sources: TimeSources = {}
        for n, (name, axes) in enumerate(zip(names, time_axes, strict=True)):
            time_sources[name] = [i for i in leaves_with_time if axes and reaches[i][n]]
        return time_sources
    return None


def _match_time_sources_by_shape(loss: Loss, outputs: Inputs, targets: Inputs) -> TimeSources:
    """Takes the sources of each term to be the leaves that share its `(batch, time)` shape."""
    leaves = padded.leaves((outputs, targets))
    arguments = abstract_like(padded.strip_lengths((outputs, targets)))
    terms = jax.eval_shape(functools.partial(call_checked, loss), *arguments)
    return {name: _find_leaves_by_shape(leaves, {term.shape[:2]}) for name, term in terms.items()}


def _find_leaves_by_shape(leaves: list[Leaf], batch_and_time: set[Shape]) -> list[int]:
    """Returns the indices of the leaves whose first two sizes are a pair in `batch_and_time`."""
    return [
        i for i, leaf in enumerate(leaves) if leaf.ndim > 1 and leaf.shape[:2] in batch_and_time
    ]


def guess_time_axes(arguments: PyTree) -> Iterator[tuple[list[int], PyTree]]:
    """Yields guesses at which leaves of `arguments` have a time axis, largest guess first.

    Every `Padded` has a time axis. A plain array with the same first two sizes may have one too,
    or may match by coincidence. Tracing tells the two cases apart: each guess gives its time axes
    a symbolic size, which equals no other size, so a wrong guess fails to trace.

    Yields:
        The indices of the leaves that are guessed to have a time axis, and `arguments` as plain
        `ShapeDtypeStruct`s in which axis 1 of those leaves has the symbolic size.
    """
    leaves, treedef = jax.tree.flatten(abstract_like(arguments), is_leaf=padded.is_padded)
    certain = [i for i, leaf in enumerate(leaves) if isinstance(leaf, Padded)]
    same_shape = _find_leaves_by_shape(leaves, {leaves[i].shape[:2] for i in certain})
    candidates = [i for i in same_shape if i not in certain]
    time = proof.symbolic_length(arguments)
    for size in range(len(candidates), -1, -1):
        guesses = itertools.combinations(candidates, size)
        for guess in itertools.islice(guesses, _MAX_GUESSES_PER_SIZE):
            leaves_with_time = sorted([*certain, *guess])
            arrays = [
                padded.abstract_with_length(array, time) if i in leaves_with_time else array
                for i, array in enumerate(padded.strip_lengths(leaves))
            ]
            yield leaves_with_time, jax.tree.unflatten(treedef, arrays)


def is_row_independent(
    loss: Loss, outputs: Inputs, targets: Inputs, slice_rows: int, *, derivatives: bool = True
) -> bool:
    """Returns whether the loss is declared or proven to be independent across rows.

    The proof shows that a slice of `slice_rows` rows gets the same losses alone as it does in the
    full batch. With `derivatives`, any custom derivative rules must be independent across rows too.
    """
    if traits := function_traits(loss):
        return traits.rowwise is True
    batch_sizes = {leaf.shape[:1] for leaf in jax.tree.leaves((outputs, targets))}
    is_stepwise = find_time_sources(loss, outputs, targets) is not None
    arguments = padded.strip_lengths((outputs, targets)) if is_stepwise else (outputs, targets)

    def trace(rows: int) -> jaxprs.AnyJaxpr:
        make_jaxpr = jax.make_jaxpr(functools.partial(call_checked, loss))
        return make_jaxpr(*abstract_with_rows(arguments, rows))

    rows = jax.tree.leaves(outputs)[0].shape[0]
    if len(batch_sizes) != 1:
        return False
    return proof.prove_rowwise(trace, rows, slice_rows, derivatives=derivatives)


def count_independent_axes(loss: Loss, shape: Shape, outputs: Inputs, targets: Inputs) -> int:
    """Returns the number of leading axes of `shape` along which the loss is independent.

    `shape` is that of the sample weights, such as `(batch, time)`. The result is 0 if rows may
    interact, 1 if only rows are independent, 2 if time steps are too, and so on.
    """
    if not shape or not is_row_independent(loss, outputs, targets, slice_rows=2):
        return 0
    traits, arguments = function_traits(loss), abstract_like((outputs, targets))
    if padded.has_padding(arguments):
        return 2 if len(shape) > 1 and find_time_sources(loss, outputs, targets) else 1

    def is_independent_along(axis: int) -> bool:
        """Tries to prove the loss stepwise, with `axis` in the role of the time axis."""
        size = proof.symbolic_length(arguments)

        def make_axis_symbolic(leaf: jax.ShapeDtypeStruct) -> jax.ShapeDtypeStruct:
            has_axis = leaf.shape[: axis + 1] == shape[: axis + 1]
            return padded.abstract_with_length(leaf, size, axis) if has_axis else leaf

        proven = proof.prove_stepwise(
            functools.partial(call_checked, loss), jax.tree.map(make_axis_symbolic, arguments)
        )
        if proven is None:
            return False
        return all(proof.time_axes(term) == [axis] for term in proven.results.values())

    num_axes = 2 if traits and traits.stepwise else 1
    while num_axes < len(shape) and is_independent_along(num_axes):
        num_axes += 1
    return min(num_axes, len(shape))
