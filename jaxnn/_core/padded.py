"""Sequences of several lengths in one array, and how their lengths follow them."""

import dataclasses
from collections.abc import Callable, Iterable, Sequence
from typing import NoReturn

import jax
import jax.numpy as jnp
import numpy as np

from jaxnn._core import checks
from jaxnn._core.arrays import as_data, is_float, is_readable, pad_dims, poison
from jaxnn._core.errors import UnknownSteps
from jaxnn._core.types import Array, ArrayLike, Inputs, Leaf, PyTree, Shape, Unchecked


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True, eq=False)
class Padded:
    """Sequences that are padded at the end. It is a pytree, and goes wherever an `x` or `y` goes.

    What the padding holds never matters. Indexing picks rows. `+`, `-`, `*` and `/` work with
    numbers, arrays and a `Padded` of the same lengths, and leave zeros in the padding.

    Args:
        values: Shape `(batch, time, ...)`.
        lengths: Integers from 0 to `time`, of shape `(batch,)`.

    >>> Padded(np.array([[7, 8, 9], [4, 0, 0]]), np.array([3, 1])).real_steps.tolist()
    [[True, True, True], [True, False, False]]
    """

    values: Leaf
    lengths: Leaf

    @property
    def real_steps(self) -> Leaf:
        """Which steps exist, as booleans of shape `(batch, time)`."""
        steps = np.arange(np.shape(self.values)[1], dtype=np.int32)
        lengths = as_data("lengths", self.lengths).astype(np.int32)
        return steps[None] < lengths[:, None]

    def __len__(self) -> int:
        return len(self.lengths)

    def __getitem__(self, rows: Unchecked) -> "Padded":
        if isinstance(rows, tuple):
            raise IndexError("a Padded takes an index of rows alone. Index its .values instead.")
        return Padded(self.values[rows], self.lengths[rows])

    def __array__(self, *_: object, **__: object) -> NoReturn:
        raise TypeError("this takes a plain array, but got a Padded. Pass its .values.")

    __array_ufunc__ = None  # So that `array + padded` comes here too.

    def __add__(self, other: Unchecked) -> "Padded":
        return _arithmetic(jnp.add, self, other)

    def __radd__(self, other: Unchecked) -> "Padded":
        return _arithmetic(jnp.add, other, self)

    def __sub__(self, other: Unchecked) -> "Padded":
        return _arithmetic(jnp.subtract, self, other)

    def __rsub__(self, other: Unchecked) -> "Padded":
        return _arithmetic(jnp.subtract, other, self)

    def __mul__(self, other: Unchecked) -> "Padded":
        return _arithmetic(jnp.multiply, self, other)

    def __rmul__(self, other: Unchecked) -> "Padded":
        return _arithmetic(jnp.multiply, other, self)

    def __truediv__(self, other: Unchecked) -> "Padded":
        return _arithmetic(jnp.divide, self, other)

    def __rtruediv__(self, other: Unchecked) -> "Padded":
        return _arithmetic(jnp.divide, other, self)

    def __neg__(self) -> "Padded":
        return self * -1


jax.export.register_pytree_node_serialization(
    Padded,
    serialized_name="jaxnn.Padded",
    serialize_auxdata=lambda _: b"",
    deserialize_auxdata=lambda _: (),
)


def _arithmetic(operation: Callable[[Array, Array], Array], *operands: Unchecked) -> Padded:
    sequences = list(filter(is_padded, operands))
    first, last = sequences[0], sequences[-1]
    shapes = [
        np.shape(plain(operand)) if is_padded(operand) else np.shape(operand)
        for operand in operands
    ]
    shape, rank = np.broadcast_shapes(*shapes), first.values.ndim
    if (
        len(shape) != rank
        or last.values.ndim != rank
        or any(sequence.values.shape[:2] != shape[:2] for sequence in sequences)
    ):
        raise ValueError(
            f"arithmetic on a Padded must keep its rows and steps, but the shapes are {shapes}. "
            "Pad both to one length, and give them as many axes."
        )
    if all(is_readable(sequence.lengths) for sequence in sequences) and not np.array_equal(
        first.lengths, last.lengths
    ):
        raise ValueError(
            f"arithmetic on two Padded needs equal lengths, but got {first.lengths} and "
            f"{last.lengths}."
        )
    real = pad_dims(first.real_steps, rank)

    def safe(operand: Unchecked) -> Unchecked:
        """Ones in the padding, so that no NaN from there reaches a gradient."""
        array = operand.values if is_padded(operand) else operand
        if not np.ndim(array):
            return array
        return jnp.where(
            real,
            jnp.broadcast_to(jnp.asarray(array), shape),
            jnp.ones((), jnp.result_type(jnp.asarray(array))),
        )

    result = operation(*map(safe, operands))
    return cleaned(joined(lambda same: same[0], [Padded(result, s.lengths) for s in sequences]))


def pad(sequences: Iterable[ArrayLike], *, length: int | None = None) -> Padded:
    """Stacks sequences of different lengths, with zeros after each.

    Args:
        sequences: Arrays or lists of shape `(time, ...)`, which differ only in `time`.
        length: The length to pad to. None is the longest sequence's.

    Raises:
        ValueError: A sequence is longer than `length`, or its steps have another shape.

    >>> padded = pad([[7, 8, 9], [4]])
    >>> padded.values.tolist(), padded.lengths.tolist()
    ([[7, 8, 9], [4, 0, 0]], [3, 1])
    """
    arrays = [np.asarray(as_data(f"sequences[{i}]", steps)) for i, steps in enumerate(sequences)]
    if not arrays or not all(array.ndim for array in arrays):
        raise ValueError("pad takes a list of one or more sequences, such as [[7, 8, 9], [4]].")
    lengths = np.array([len(array) for array in arrays], np.int32)
    length = max(1, lengths.max()) if length is None else checks.count("length", length)
    if lengths.max() > length:
        raise ValueError(
            f"sequences[{lengths.argmax()}] has {lengths.max()} steps, but length is {length}. "
            "pad never cuts a sequence: cut it yourself, or raise length."
        )
    # An empty list has no shape or dtype to speak of.
    filled = {i: array for i, array in enumerate(arrays) if len(array)} or {0: arrays[0]}
    step = next(iter(filled.values())).shape[1:]
    dtype = np.result_type(*{array.dtype for array in filled.values()})
    values = np.zeros((len(arrays), length, *step), dtype)
    for i, array in filled.items():
        checks.shape(f"each step of sequences[{i}]", array.shape[1:], step)
        values[i, : len(array)] = array
    return Padded(values, lengths)


def is_padded(value: object) -> bool:
    return isinstance(value, Padded)


def entries(tree: Inputs) -> list[Inputs]:
    """The arrays and `Padded` values of a tree."""
    return jax.tree.leaves(tree, is_leaf=is_padded)


def has_padding(tree: Inputs) -> bool:
    return any(map(is_padded, entries(tree)))


def map_padded(function: Callable[[Padded], Inputs], tree: Inputs) -> Inputs:
    return jax.tree.map(lambda a: function(a) if is_padded(a) else a, tree, is_leaf=is_padded)


def map_values(function: Callable[[Array], Array], tree: Inputs) -> Inputs:
    """Applies a function of each step to every array, and leaves zeros in the padding."""

    def one(entry: Inputs) -> Inputs:
        if is_padded(entry):
            return cleaned(Padded(function(entry.values), entry.lengths))
        return function(entry)

    return jax.tree.map(one, tree, is_leaf=is_padded)


def plain(tree: Inputs) -> Inputs:
    return map_padded(lambda padded: padded.values, tree)


def only_real(values: Array, real_steps: Array | None) -> Array:
    """`values` with zeros in the padding. No gradient passes there, not even a NaN."""
    if real_steps is None:
        return values
    return jnp.where(pad_dims(real_steps, values.ndim), values, jnp.zeros((), values.dtype))


def marked_clean(sequence: Padded) -> Padded:
    """Notes that the padding needs no zeroing, so that passing it on adds nothing to a program."""
    vars(sequence)["_is_clean"] = True
    return sequence


def is_clean(value: object) -> bool:
    return getattr(value, "_is_clean", False)


def cleaned(tree: Inputs) -> Inputs:
    """`tree` with zeros in the padding of each `Padded`."""

    def clean(sequence: Padded) -> Padded:
        if is_clean(sequence):
            return sequence
        values = only_real(sequence.values, sequence.real_steps)
        return marked_clean(Padded(values, sequence.lengths))

    return map_padded(clean, tree)


def no_such_steps(shape: Shape, steps: Shape) -> UnknownSteps:
    return UnknownSteps(
        f"the padded steps have shape {steps}, which an array of shape {shape} does not have. A "
        "layer that changes or removes the time axis must say how, in output_steps, and run the "
        "layers within it with context.run."
    )


def with_steps(tree: Inputs, real_steps: Leaf, lengths: Leaf = None) -> Inputs:
    """Makes a `Padded` of each array. A row whose padding is not at its end is NaN."""
    if real_steps is None:
        return tree
    for shape in map(np.shape, jax.tree.leaves(tree)):
        if shape[:2] != real_steps.shape:
            raise no_such_steps(shape, real_steps.shape)
    if lengths is None:
        real_steps = real_steps.astype(bool)
        lengths = real_steps.sum(axis=1, dtype=np.int32)
        tree = poison_rows(tree, (real_steps[:, 1:] & ~real_steps[:, :-1]).any(axis=1))
    return jax.tree.map(lambda array: Padded(array, lengths), tree)


def poison_rows(tree: PyTree, bad: Array) -> PyTree:
    def one(array: Array) -> Array:
        has_rows = is_float(array) and array.shape[:1] == bad.shape
        return poison(array, pad_dims(bad, array.ndim)) if has_rows else array

    return jax.tree.map(one, tree)


def poison_bad_lengths(outputs: Inputs, x: Inputs) -> Inputs:
    """Makes a row NaN if a length of it in `x` is negative, or beyond the steps there are."""
    for sequence in filter(is_padded, entries(x)):
        lengths = sequence.lengths.astype(jnp.int32)
        outputs = poison_rows(outputs, (lengths < 0) | (lengths > sequence.values.shape[1]))
    return outputs


def joined(function: Callable[[list[Array]], Array], branches: Sequence[Inputs]) -> Inputs:
    """`function` of several branches' outputs. A row whose lengths differ between them is NaN."""
    if not any(map(is_padded, branches)):
        return function(list(branches))
    shapes = [a.values.shape[:2] if is_padded(a) else "no time axis" for a in branches]
    if len(set(shapes)) > 1:
        raise UnknownSteps(f"branches that are joined need the same steps, but have {shapes}.")
    values, lengths = function(plain(list(branches))), branches[0].lengths
    for branch in branches:
        if branch.lengths is not lengths:
            values = poison_rows(values, branch.lengths.astype(int) != lengths.astype(int))
    return Padded(values, lengths)
