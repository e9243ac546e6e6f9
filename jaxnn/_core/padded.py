"""Sequences of several lengths in one array, and how their lengths follow them."""

import dataclasses
import operator
from collections.abc import Callable, Iterable, Sequence
from typing import NoReturn

import jax
import jax.numpy as jnp
import numpy as np

from jaxnn._core import checks, text_tables
from jaxnn._core.arrays import (
    abstract_like,
    append_axes,
    as_numpy_or_jax,
    is_concrete,
    is_float,
    nan_where,
    upcast_tree,
)
from jaxnn._core.errors import PaddedAsArrayError, UnknownPaddingError
from jaxnn._core.types import AnyArray, Array, ArrayLike, Inputs, PyTree, Shape, Unchecked


class PaddedAttributeError(PaddedAsArrayError, AttributeError):
    pass


class PaddedIndexError(PaddedAsArrayError, IndexError):
    pass


def _operator(
    operation: Callable[[Array, Array], Array], *, swapped: bool = False
) -> Callable[["Padded", Unchecked], "Padded"]:
    def method(self: "Padded", other: Unchecked) -> "Padded":
        if other is None:
            return NotImplemented
        return _arithmetic(operation, *((other, self) if swapped else (self, other)))

    return method


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True, eq=False)
class Padded:
    """Sequences that are padded at the end. It is a pytree, and goes wherever an `x` or `y` goes.

    What the padding holds never matters, since a `Padded` only does what cannot count it.
    Arithmetic and comparisons work with numbers, arrays and a `Padded` of the same lengths. So do
    `h @ matrix` and `astype`. An index picks rows, as `h[:8]` does, or features, as `h[..., 0]`
    does. Whatever would mix the steps, such as `h.mean(1)`, raises.

    Args:
        values: Shape `(batch, time, ...)`.
        lengths: Integers from 0 to `time`, of shape `(batch,)`.

    >>> Padded(np.array([[7, 8, 9], [4, 0, 0]]), np.array([3, 1])).real_steps.tolist()
    [[True, True, True], [True, False, False]]
    """

    values: AnyArray
    lengths: AnyArray

    @property
    def shape(self) -> Shape:
        """That of `values`, as `ndim` and `dtype` are."""
        return tuple(np.shape(self.values))

    @property
    def ndim(self) -> int:
        return len(self.shape)

    @property
    def dtype(self) -> np.dtype:
        return (self.values if hasattr(self.values, "dtype") else np.asarray(self.values)).dtype

    @property
    def real_steps(self) -> AnyArray:
        """Which steps exist, as booleans of shape `(batch, time)`."""
        time = self.shape[1]
        steps = (jnp if jax.export.is_symbolic_dim(time) else np).arange(time, dtype=np.int32)
        lengths = as_numpy_or_jax("lengths", self.lengths).astype(np.int32)
        return steps[None] < lengths[:, None]

    def map(self, function: Callable[[Array], Array]) -> "Padded":
        """`function` of the values. It must compute each step alone, and keep the first two axes.

        >>> pad([[1.0, 4.0], [9.0]]).map(jnp.sqrt).values.tolist()
        [[1.0, 2.0], [3.0, 0.0]]
        """
        return each_step(function, self)

    def reversed(self) -> "Padded":
        """Each sequence backwards, still padded at its end.

        >>> pad([[1, 2, 3], [4, 5]]).reversed().values.tolist()
        [[3, 2, 1], [5, 4, 0]]
        """
        last = jnp.asarray(self.lengths, jnp.int32)[:, None] - 1
        steps = (last - jnp.arange(self.shape[1], dtype=jnp.int32)[None]).clip(0)
        values = jnp.take_along_axis(
            jnp.asarray(self.values), append_axes(steps, self.ndim), axis=1
        )
        return zero_padding(Padded(values, self.lengths))

    def filled(self, value: Unchecked) -> AnyArray:
        """A plain array with `value` in the padding, such as `-inf` before a softmax.

        >>> pad([[1, 2], [3]]).filled(-1).tolist()
        [[1, 2], [3, -1]]
        """
        values, real = (
            as_numpy_or_jax("values", self.values),
            append_axes(self.real_steps, self.ndim),
        )
        is_on_device = any(isinstance(array, jax.Array) for array in (values, real, value))
        return (jnp if is_on_device else np).where(real, values, value)

    def astype(self, dtype: jax.typing.DTypeLike) -> "Padded":
        return self.map(lambda values: values.astype(dtype))

    def _repr_html_(self) -> str | None:
        if not all(hasattr(a, "shape") and is_concrete(a) for a in (self.values, self.lengths)):
            return None
        table = [["row", "length", "real steps"]]
        for i, length in enumerate(np.asarray(self.lengths[:10]).tolist()):
            steps = np.asarray(self.values[i, :length])
            text = np.array2string(steps, precision=3, threshold=12, edgeitems=2, separator=", ")
            table.append([str(i), str(length), text])
        table += [["...", "", ""]] * (len(self) > 10)
        return text_tables.as_html(f"Padded {self.dtype}{list(self.shape)}", table, left=3)

    def __len__(self) -> int:
        return len(self.lengths)

    def __getitem__(self, index: Unchecked) -> "Padded":
        if not isinstance(index, tuple):
            return Padded(self.values[index], self.lengths[index])
        if not _picks_features(index, self.ndim):
            raise PaddedIndexError.here(
                "a Padded takes an index of rows alone, or of features alone."
            )
        return Padded(self.values[index], self.lengths)

    __add__, __radd__ = _operator(operator.add), _operator(operator.add, swapped=True)
    __sub__, __rsub__ = _operator(operator.sub), _operator(operator.sub, swapped=True)
    __mul__, __rmul__ = _operator(operator.mul), _operator(operator.mul, swapped=True)
    __truediv__, __rtruediv__ = _operator(jnp.divide), _operator(jnp.divide, swapped=True)
    __pow__, __rpow__ = _operator(operator.pow), _operator(operator.pow, swapped=True)
    __and__ = __rand__ = _operator(operator.and_)
    __or__ = __ror__ = _operator(operator.or_)
    __lt__, __le__ = _operator(operator.lt), _operator(operator.le)
    __gt__, __ge__ = _operator(operator.gt), _operator(operator.ge)
    # Without these, `ids == 0` would be a single False.
    __eq__, __ne__ = _operator(operator.eq), _operator(operator.ne)  # type: ignore[assignment]
    __hash__ = object.__hash__
    __array_ufunc__ = None  # So that `array + padded` comes here too.

    def __neg__(self) -> "Padded":
        return self.map(operator.neg)

    def __abs__(self) -> "Padded":
        return self.map(operator.abs)

    def __invert__(self) -> "Padded":
        return self.map(operator.invert)

    def __matmul__(self, matrix: ArrayLike) -> "Padded":
        if self.ndim < 3 or is_padded(matrix) or np.ndim(matrix) > 2:
            raise PaddedAsArrayError.here(
                "`@` on a Padded takes one matrix, for each step's features."
            )
        return self.map(lambda values: values @ jnp.asarray(matrix))

    # The rest is what an array can do, and a Padded must not.

    def __bool__(self) -> NoReturn:
        raise TypeError("a Padded has many values, so it is neither true nor false.")

    def __array__(self, *_: object, **__: object) -> NoReturn:
        raise PaddedAsArrayError.here("this takes a plain array, but got a Padded.")

    def __getattr__(self, name: str) -> NoReturn:
        if name == "sharding":  # `jnp.zeros_like` asks for it, and would then drop the lengths.
            raise PaddedAsArrayError.here("this takes a plain array, but got a Padded.")
        if name.startswith("_") or not (hasattr(np.ndarray, name) or name == "at"):
            raise AttributeError(f"a Padded has no attribute {name!r}")
        raise PaddedAttributeError.here(f"a Padded has no .{name}, which could count its padding.")


def _picks_features(index: tuple[Unchecked, ...], ndim: int) -> bool:
    """Whether an index leaves the rows and the steps as they are."""
    if sum(not isinstance(part, slice | None) and part is not ... for part in index) > 1 and any(
        np.ndim(part) for part in index
    ):
        return False  # NumPy may move the axes of such an index to the front.
    if index and index[0] is ...:
        return sum(part is not None for part in index[1:]) <= ndim - 2
    return len(index) > 1 and all(isinstance(p, slice) and p == slice(None) for p in index[:2])


jax.export.register_pytree_node_serialization(
    Padded,
    serialized_name="jaxnn.Padded",
    serialize_auxdata=lambda _: b"",
    deserialize_auxdata=lambda _: (),
)


def each_step(function: Callable[..., Inputs], *inputs: Inputs) -> Inputs:
    """`function(*inputs)`, for a function that computes each step of a sequence alone.

    With plain arrays it is just that call. If some inputs are a `Padded`, all of the same lengths,
    the function gets their values, and its results are a `Padded` too. So code that is written
    with it works with padding and without.

    Raises:
        ValueError: The lengths differ, or a result lacks the rows and steps. With traced lengths
            that differ, the row is NaN.

    >>> a, b = pad([[1.0, 5.0], [2.0]]), pad([[3.0, 4.0], [1.0]])
    >>> each_step(jnp.maximum, a, b).values.tolist()
    [[3.0, 5.0], [2.0, 0.0]]
    """
    sequences = list(filter(is_padded, leaves(inputs)))
    if not sequences:
        return function(*inputs)
    first = sequences[0]
    for other in sequences[1:]:
        _require_same_steps(first, other)

    def with_lengths(result: Array) -> Padded:
        if np.shape(result)[:2] != first.shape[:2]:
            raise ValueError(
                f"a function of each step must keep the rows and steps {first.shape[:2]}, but gave "
                f"shape {np.shape(result)}. To reduce over the steps, use global_pool."
            )
        return zero_padding(
            combine_branches(lambda same: same[0], [Padded(result, s.lengths) for s in sequences])
        )

    return jax.tree.map(with_lengths, function(*map_padded(_harmless_values, inputs)))


def _harmless_values(sequence: Padded) -> Array:
    """Ones in the padding give no NaN in a logarithm or a division, and 0 is always an id."""
    values = jnp.asarray(sequence.values)
    filler = jnp.asarray(is_float(values), values.dtype)
    return jnp.where(append_axes(sequence.real_steps, values.ndim), values, filler)


def _require_same_steps(a: Padded, b: Padded) -> None:
    if a.shape[:2] != b.shape[:2]:
        raise ValueError(
            f"two Padded need the same rows and steps, but have shapes {a.shape} and {b.shape}. "
            "Pad both to one length."
        )
    is_known = a.lengths is not b.lengths and is_concrete(a.lengths) and is_concrete(b.lengths)
    if is_known and not np.array_equal(a.lengths, b.lengths):
        raise ValueError(f"two Padded need equal lengths, but got {a.lengths} and {b.lengths}.")


def _arithmetic(operation: Callable[[Array, Array], Array], *operands: Unchecked) -> Padded:
    sequences, shapes = list(filter(is_padded, operands)), list(map(np.shape, operands))
    shape = jnp.broadcast_shapes(*shapes)
    if any((s.ndim, s.shape[:2]) != (len(shape), shape[:2]) for s in sequences):
        raise ValueError(
            f"arithmetic on a Padded must keep its rows and steps, but the shapes are {shapes}. "
            "Pad both to one length, and give them as many axes."
        )

    def with_steps(operand: Unchecked) -> Unchecked:
        """An array may hold anything at the padded steps too."""
        if is_padded(operand) or not np.ndim(operand):
            return operand
        return Padded(jnp.broadcast_to(jnp.asarray(operand), shape), sequences[0].lengths)

    return each_step(operation, *map(with_steps, operands))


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
    arrays = [
        np.asarray(as_numpy_or_jax(f"sequences[{i}]", steps)) for i, steps in enumerate(sequences)
    ]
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


def leaves(tree: Inputs) -> list[Inputs]:
    """The arrays and `Padded` values of a tree."""
    return jax.tree.leaves(tree, is_leaf=is_padded)


def has_padding(tree: Inputs) -> bool:
    return any(map(is_padded, leaves(tree)))


def map_padded(function: Callable[[Padded], Inputs], tree: Inputs) -> Inputs:
    return jax.tree.map(lambda a: function(a) if is_padded(a) else a, tree, is_leaf=is_padded)


def map_values(function: Callable[[Array], Array], tree: Inputs) -> Inputs:
    """`function` of every array or `Padded`, for a function that is safe on the padding's zeros."""

    def one(entry: Inputs) -> Inputs:
        if is_padded(entry):
            return zero_padding(Padded(function(zero_padding(entry).values), entry.lengths))
        return function(entry)

    return jax.tree.map(one, tree, is_leaf=is_padded)


def strip_lengths(tree: Inputs) -> Inputs:
    return map_padded(lambda padded: padded.values, tree)


def zero_padded_steps(values: AnyArray, real_steps: Array | None) -> Array:
    """`values` with zeros in the padding. No gradient passes there, not even a NaN."""
    if real_steps is None:
        return values
    return jnp.where(append_axes(real_steps, values.ndim), values, jnp.zeros((), values.dtype))


def mark_zero_padded(sequence: Padded) -> Padded:
    """Notes that the padding needs no zeroing, so that passing it on adds nothing to a program."""
    vars(sequence)["_is_clean"] = True
    return sequence


def is_zero_padded(value: object) -> bool:
    return getattr(value, "_is_clean", False)


def upcast_inputs(tree: Inputs) -> Inputs:
    """`tree` with float32 in the place of any narrower floats. Zeros in the padding stay known."""

    def convert(entry: Inputs) -> Inputs:
        return mark_zero_padded(upcast_tree(entry)) if is_zero_padded(entry) else upcast_tree(entry)

    return jax.tree.map(convert, tree, is_leaf=is_padded)


def zero_padding(tree: Inputs) -> Inputs:
    """`tree` with zeros in the padding of each `Padded`."""

    def clean(sequence: Padded) -> Padded:
        if is_zero_padded(sequence):
            return sequence
        values = zero_padded_steps(as_numpy_or_jax("values", sequence.values), sequence.real_steps)
        return mark_zero_padded(Padded(values, sequence.lengths))

    return map_padded(clean, tree)


def attach_lengths(tree: Inputs, real_steps: AnyArray, lengths: AnyArray = None) -> Inputs:
    """Makes a `Padded` of each array. A row whose padding is not at its end is NaN."""
    if real_steps is None:
        return tree
    for shape in map(np.shape, jax.tree.leaves(tree)):
        if shape[:2] != real_steps.shape:
            raise UnknownPaddingError(
                f"the padded steps have shape {real_steps.shape}, which an array of shape {shape} "
                "does not have. A layer that changes or removes the time axis must say how, in "
                "output_steps, and name the layers within it in parts."
            )
    if lengths is None:
        real_steps = real_steps.astype(bool)
        lengths = real_steps.sum(axis=1, dtype=np.int32)
        tree = nan_rows(tree, (real_steps[:, 1:] & ~real_steps[:, :-1]).any(axis=1))
    return jax.tree.map(lambda array: Padded(array, lengths), tree)


def nan_rows(tree: PyTree, bad: Array) -> PyTree:
    def one(array: Array) -> Array:
        has_rows = is_float(array) and array.shape[:1] == bad.shape
        return nan_where(array, append_axes(bad, array.ndim)) if has_rows else array

    return jax.tree.map(one, tree)


def nan_for_bad_lengths(outputs: Inputs, x: Inputs) -> Inputs:
    """Makes a row NaN if a length of it in `x` is negative, or beyond the steps there are."""
    for sequence in filter(is_padded, leaves(x)):
        lengths = sequence.lengths.astype(jnp.int32)
        outputs = nan_rows(outputs, (lengths < 0) | (lengths > sequence.shape[1]))
    return outputs


def combine_branches(
    function: Callable[[list[Array]], Array], branches: Sequence[Inputs]
) -> Inputs:
    """`function` of several branches' outputs. A row whose lengths differ between them is NaN."""
    if not any(map(is_padded, branches)):
        return function(list(branches))
    shapes = [a.shape[:2] if is_padded(a) else "no time axis" for a in branches]
    if len(set(shapes)) > 1:
        raise UnknownPaddingError(
            f"branches that are joined need the same steps, but have {shapes}."
        )
    values, lengths = function(strip_lengths(list(branches))), branches[0].lengths
    for branch in branches:
        if branch.lengths is not lengths:
            values = nan_rows(values, branch.lengths.astype(int) != lengths.astype(int))
    return Padded(values, lengths)


def abstract_with_length(entry: Inputs, length: Unchecked, axis: int = 1) -> Inputs:
    """The outline of an array or a `Padded`, with another size along `axis`."""
    if is_padded(entry):
        return Padded(
            abstract_with_length(entry.values, length, axis), abstract_like(entry.lengths)
        )
    outline = abstract_like(entry)
    return outline.update(shape=(*outline.shape[:axis], length, *outline.shape[axis + 1 :]))
