"""Defines `Padded`, a batch of sequences of different lengths, and the functions that work on it.

A `Padded` keeps the lengths together with the values, so that no layer, loss or metric can mistake
padding for data. A row is one sequence of the batch, and its real steps are the time steps that are
not padding. In docstrings and messages, `h` stands for any `Padded`.

The public API comes first: `Padded`, `pad` and `each_step`. Their private helpers follow, and then
the functions with which the rest of jaxnn handles pytrees that contain a `Padded`.
"""

from __future__ import annotations

import dataclasses
import functools
import operator
from collections.abc import Callable, Iterable, Iterator, Sequence
from types import EllipsisType
from typing import TYPE_CHECKING, Any, NoReturn, SupportsIndex, TypeAlias, TypeVar, cast, overload

import jax
import jax.numpy as jnp
import numpy as np

from jaxnn._core import checks, proof, text_tables
from jaxnn._core.arrays import (
    abstract_like,
    append_axes,
    as_numpy_or_jax,
    is_array_type,
    is_concrete,
    is_float,
    is_traced,
    nan_where,
    to_jax_dtype,
    upcast_tree,
)
from jaxnn._core.errors import PaddedAsArrayError, UnknownPaddingError
from jaxnn._core.types import (
    AnyArray,
    Array,
    ArrayLike,
    DataLike,
    EitherArray,
    HasShapeAndDtype,
    Inputs,
    NumpyOrJaxArray,
    PyTree,
    Shape,
)

Result = TypeVar("Result")
# What may stand between two commas in `h[...]`.
AxisIndex: TypeAlias = SupportsIndex | slice | ArrayLike | EllipsisType | None

# Compiled code gives this length to a row that has no valid one, if the row cannot hold a NaN. It
# is large, so that no time step counts as padding, and a NaN put there later is not zeroed.
INVALID_LENGTH = 2**31 - 1


class PaddedAttributeError(PaddedAsArrayError, AttributeError):
    """Raised for an array attribute that a `Padded` does not have, such as `h.mean`."""


class PaddedIndexError(PaddedAsArrayError, IndexError):
    """Raised for an index that would separate the values from their lengths, such as `h[:, 0]`."""


def _make_operator(
    operation: Callable[[Array, Array], Array], *, reflected: bool = False
) -> Callable[[Padded, ArrayLike | Padded], Padded]:
    """Makes a method such as `__add__`, or `__radd__` if `reflected` is true."""

    def method(self: Padded, other: ArrayLike | Padded) -> Padded:
        if other is None:  # Python then makes `h == None` false.
            return NotImplemented
        operands = (other, self) if reflected else (self, other)
        return _apply_operator(operation, *operands)

    return method


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True, eq=False)
class Padded:
    """A batch of sequences of different lengths, padded at the end and stored with their lengths.

    Make one with `pad`, and pass it wherever jaxnn takes inputs `x` or targets `y`. Layers, losses
    and metrics then ignore the padding. A `Padded` is a pytree, so it also works under `jax.jit`.

    The contents of the padding never affect a result, because a `Padded` `h` supports only
    operations that treat each time step separately:

    - Arithmetic and comparisons with numbers, arrays, or a `Padded` of the same lengths.
    - `h @ matrix`, `h.astype(dtype)` and `h.map(function)`.
    - Indexing rows, as in `h[:8]`, or features, as in `h[..., 0]`.

    An operation that would combine time steps, such as `h.mean(1)`, raises an error. Use
    `global_pool` to reduce over time, or `h.filled(value)` to get an ordinary array.

    Combining two `Padded` whose lengths differ raises an error too. Code under `jit` cannot check
    the lengths in advance, so the sequence becomes NaN instead. Booleans and integers have no NaN,
    so such a sequence is marked as invalid: floats that are computed from it are NaN, and `filled`
    raises an error when the compiled code runs.

    Args:
        values: A NumPy or JAX array of shape `(batch, time, ...)`.
        lengths: The length of each sequence: integers from 0 to `time`, of shape `(batch,)`.

    >>> import jaxnn
    >>> h = jaxnn.Padded(np.array([[7, 8, 9], [4, 0, 0]]), lengths=np.array([3, 1]))
    >>> print((h + 1).filled(0))
    [[ 8  9 10]
     [ 5  0  0]]
    """

    values: EitherArray
    lengths: EitherArray

    if TYPE_CHECKING:  # The constructor accepts more types than the fields declare.

        def __init__(
            self, values: DataLike | HasShapeAndDtype, lengths: DataLike | HasShapeAndDtype
        ) -> None: ...

    @property
    def shape(self) -> Shape:
        """The shape of `values`: `(batch, time, ...)`."""
        return tuple(np.shape(self.values))

    @property
    def ndim(self) -> int:
        """The number of axes of `values`."""
        return len(self.shape)

    @property
    def dtype(self) -> np.dtype:
        """The dtype of `values`."""
        return (self.values if hasattr(self.values, "dtype") else np.asarray(self.values)).dtype

    @property
    def real_steps(self) -> EitherArray:
        """Booleans of shape `(batch, time)` that are true for data and false for padding."""
        time = self.shape[1]
        xp = jnp if jax.export.is_symbolic_dim(time) else np
        steps = xp.arange(time, dtype=np.int32)
        lengths = as_numpy_or_jax("lengths", self.lengths).astype(np.int32)
        return steps[None] < lengths[:, None]

    def map(self, function: Callable[[Array], jax.typing.ArrayLike]) -> Padded:
        """Applies `function` to the values, and returns a `Padded` with the same lengths.

        Args:
            function: Maps an array of shape `(batch, time, ...)` to an array with the same first
                two axes. It must compute each time step independently, which is not checked.

        >>> import jaxnn
        >>> print(jaxnn.pad([[1.0, 4.0], [9.0]]).map(jnp.sqrt).values)
        [[1. 2.]
         [3. 0.]]
        """
        return each_step(function, self)

    def reversed(self) -> Padded:
        """Returns a `Padded` of the same shape with each sequence reversed in time.

        The padding stays at the end.

        >>> import jaxnn
        >>> print(jaxnn.pad([[7, 8, 9], [4, 5]]).reversed().values)
        [[9 8 7]
         [5 4 0]]
        """
        last = jnp.asarray(self.lengths, jnp.int32)[:, None] - 1
        steps = (last - jnp.arange(self.shape[1], dtype=jnp.int32)[None]).clip(0)
        values = jnp.take_along_axis(
            jnp.asarray(self.values), append_axes(steps, self.ndim), axis=1
        )
        return _copy_mismatch_flag(self, zero_padding(Padded(values, self.lengths)))

    def filled(self, value: jax.typing.ArrayLike) -> EitherArray:
        """Returns the values as an ordinary array, with `value` in the padding.

        Args:
            value: The number for the padding, such as 0 before a sum or `-inf` before a softmax.

        Returns:
            An array of shape `(batch, time, ...)`. It is a JAX array if the values, the lengths or
            `value` are JAX arrays, and a NumPy array otherwise.

        >>> import jaxnn
        >>> print(jaxnn.pad([[7, 8, 9], [4]]).filled(-1))
        [[ 7  8  9]
         [ 4 -1 -1]]
        """
        _check_concrete_lengths(self)
        values = as_numpy_or_jax("values", raise_if_mismatched(self).values)
        is_real = append_axes(self.real_steps, self.ndim)
        is_on_device = any(isinstance(array, jax.Array) for array in (values, is_real, value))
        array = (jnp if is_on_device else np).where(is_real, values, value)
        is_symbolic = any(map(jax.export.is_symbolic_dim, self.shape))  # As in the proof.
        if is_traced(self.lengths) and is_float(array) and not is_symbolic:
            return _nan_if_bad_length(array, self.lengths)
        return array

    def astype(self, dtype: jax.typing.DTypeLike) -> Padded:
        """Returns the same sequences with the values cast to `dtype`."""
        return _map_steps(lambda values: values.astype(dtype), self)

    def _repr_html_(self) -> str | None:
        """Shows the first 10 sequences in a notebook. Returns None if they are not concrete."""
        if not all(hasattr(a, "shape") and is_concrete(a) for a in (self.values, self.lengths)):
            return None
        table = [["row", "length", "real steps"]]
        for i, length in enumerate(np.asarray(self.lengths[:10]).tolist()):
            steps = np.asarray(self.values[i, :length])
            text = np.array2string(steps, precision=3, threshold=12, edgeitems=2, separator=", ")
            table.append([str(i), str(length), text])
        if len(self) > 10:
            table.append(["...", "", ""])
        return text_tables.as_html(f"Padded {self.dtype}{list(self.shape)}", table, left=3)

    def __len__(self) -> int:
        """Returns the number of sequences."""
        return len(self.lengths)

    def __iter__(self) -> Iterator[Padded]:
        """Yields `h[i]` for each row. Python would wait for an `IndexError`, which JAX omits."""
        return (self[i] for i in range(len(self)))

    def __getitem__(self, index: AxisIndex | tuple[AxisIndex, ...]) -> Padded:
        """Selects rows, as in `h[:8]`, or features, as in `h[..., 0]`."""
        if not isinstance(index, tuple):
            return _copy_mismatch_flag(self, Padded(self.values[index], self.lengths[index]))
        if not _indexes_only_features(index, self.ndim):
            raise PaddedIndexError.here(  # `here` makes the error quote the user's line of code.
                "a Padded can be indexed only by rows, as in h[:8], or only by features, as in "
                "h[..., 0]."
            )
        return _copy_mismatch_flag(self, Padded(self.values[index], self.lengths))

    __add__ = _make_operator(operator.add)
    __radd__ = _make_operator(operator.add, reflected=True)
    __sub__ = _make_operator(operator.sub)
    __rsub__ = _make_operator(operator.sub, reflected=True)
    __mul__ = _make_operator(operator.mul)
    __rmul__ = _make_operator(operator.mul, reflected=True)
    __truediv__ = _make_operator(jnp.divide)
    __rtruediv__ = _make_operator(jnp.divide, reflected=True)
    __pow__ = _make_operator(operator.pow)
    __rpow__ = _make_operator(operator.pow, reflected=True)
    __and__ = __rand__ = _make_operator(operator.and_)
    __or__ = __ror__ = _make_operator(operator.or_)
    __lt__, __le__ = _make_operator(operator.lt), _make_operator(operator.le)
    __gt__, __ge__ = _make_operator(operator.gt), _make_operator(operator.ge)

    # Without elementwise equality, `ids == 0` would be a single False. Type checkers assume that
    # an assigned `__eq__` returns a bool, so they are given explicit signatures.
    if TYPE_CHECKING:

        def __eq__(self, other: object) -> Padded: ...  # type: ignore[override]
        def __ne__(self, other: object) -> Padded: ...  # type: ignore[override]

    else:
        __eq__, __ne__ = _make_operator(operator.eq), _make_operator(operator.ne)

    __hash__ = object.__hash__
    __array_ufunc__ = None  # Makes NumPy leave `array + padded` to `Padded.__radd__`.

    def __neg__(self) -> Padded:
        return _map_steps(operator.neg, self)

    def __abs__(self) -> Padded:
        return _map_steps(operator.abs, self)

    def __invert__(self) -> Padded:
        return _map_steps(operator.invert, self)

    def __matmul__(self, matrix: ArrayLike) -> Padded:
        """Multiplies the features of each time step by a matrix or a vector."""
        if self.ndim < 3 or is_padded(matrix) or np.ndim(matrix) > 2:
            raise PaddedAsArrayError.here(
                "`@` needs a Padded with a feature axis on the left, and one matrix on the right."
            )
        return _map_steps(lambda values: values @ jnp.asarray(matrix), self)

    # The remaining methods only raise helpful errors for code that uses a `Padded` as an array.
    # Type checkers must not see them, or they would accept `h.mean(1)` and `np.asarray(h)`.
    if not TYPE_CHECKING:

        def __bool__(self) -> NoReturn:
            raise TypeError("a Padded has many values, so it is neither true nor false.")

        def __array__(self, *_: object, **__: object) -> NoReturn:
            raise PaddedAsArrayError.here("this takes an array, but got a Padded.")

        def __getattr__(self, name: str) -> NoReturn:
            # `jnp.zeros_like` reads `sharding`. After an `AttributeError` it would carry on, and
            # return an array without the lengths.
            if name == "sharding":
                raise PaddedAsArrayError.here("this takes an array, but got a Padded.")
            if name.startswith("_") or not (hasattr(np.ndarray, name) or name == "at"):
                raise AttributeError(f"a Padded has no attribute {name!r}")
            raise PaddedAttributeError.here(
                f"a Padded has no .{name}, because the result could include the padding."
            )


jax.export.register_pytree_node_serialization(
    Padded,
    serialized_name="jaxnn.Padded",
    serialize_auxdata=lambda _: b"",
    deserialize_auxdata=lambda _: (),
)


def pad(sequences: Iterable[DataLike], *, length: SupportsIndex | None = None) -> Padded:
    """Stacks sequences of different lengths into a `Padded`, with zeros after each sequence.

    Args:
        sequences: Arrays or lists of shape `(time, ...)`, which may differ only in `time`.
        length: The length to pad to. The default is the length of the longest sequence.

    Returns:
        A `Padded` that holds NumPy arrays: `values` of shape `(batch, length, ...)`, and `lengths`
        of shape `(batch,)`.

    Raises:
        ValueError: If a sequence is longer than `length`, or if the sequences differ in an axis
            other than time.

    >>> import jaxnn
    >>> h = jaxnn.pad([[7, 8, 9], [4]])
    >>> print(h.values)
    [[7 8 9]
     [4 0 0]]
    >>> print(h.lengths)
    [3 1]
    """
    arrays = [
        np.asarray(as_numpy_or_jax(f"sequences[{i}]", steps)) for i, steps in enumerate(sequences)
    ]
    if not arrays or not all(array.ndim for array in arrays):
        raise ValueError("jaxnn.pad takes a list of one or more sequences, such as [[7, 8], [4]].")
    lengths = np.array([len(array) for array in arrays], np.int32)
    time = max(1, lengths.max()) if length is None else checks.integer("length", length)
    if lengths.max() > time:
        raise ValueError(
            f"sequences[{lengths.argmax()}] has {lengths.max()} steps, but length={time}. "
            "jaxnn.pad never cuts a sequence: truncate it yourself, or pass a larger length=."
        )
    # Empty sequences are skipped, since `[]` has neither the dtype nor the features of the others.
    nonempty = {i: array for i, array in enumerate(arrays) if len(array)} or {0: arrays[0]}
    step_shape = next(iter(nonempty.values())).shape[1:]
    dtype = np.result_type(*{array.dtype for array in nonempty.values()})
    values = np.zeros((len(arrays), time, *step_shape), dtype)
    for i, array in nonempty.items():
        checks.shape(f"each step of sequences[{i}]", array.shape[1:], step_shape)
        values[i, : len(array)] = array
    return Padded(values, lengths)


@overload
def each_step(function: Callable[..., Result], *inputs: jax.typing.ArrayLike) -> Result: ...
@overload
def each_step(function: Callable[..., Array], first: Padded, /, *inputs: Inputs) -> Padded: ...
@overload
def each_step(
    function: Callable[..., Array], first: ArrayLike, second: Padded, /, *inputs: Inputs
) -> Padded: ...
@overload
def each_step(function: Callable[..., Inputs], *inputs: Inputs) -> Inputs: ...
def each_step(function: Callable[..., Inputs], *inputs: Inputs) -> Inputs:
    """Applies an array function, such as `jnp.maximum`, to each time step of padded sequences.

    JAX's own functions do not accept a `Padded`. `each_step` passes them the values, and attaches
    the lengths to the result. Ordinary arrays are passed on unchanged, so code that is written with
    `each_step` works both with and without padding.

    Args:
        function: Takes one argument per input, with an array of shape `(batch, time, ...)` in place
            of each `Padded`, and returns arrays with the same first two axes. It must compute each
            time step independently, which is not checked. The padding that it sees holds copies of
            a real time step, so the function only has to be finite on your data.
        *inputs: Arrays, `Padded` values that all have the same lengths, or pytrees of those.

    Returns:
        `function(*inputs)`. If any input is a `Padded`, each array in the result becomes a `Padded`
        with the same lengths, and with zeros in its padding.

    Raises:
        ValueError: If the lengths differ, or if a result does not keep the axes `(batch, time)`.
            Traced lengths cannot be compared, so a row whose lengths differ becomes NaN instead.

    >>> import jaxnn
    >>> a, b = jaxnn.pad([[1.0, 5.0], [2.0]]), jaxnn.pad([[3.0, 4.0], [1.0]])
    >>> print(jaxnn.each_step(jnp.maximum, a, b).values)
    [[3. 5.]
     [2. 0.]]
    """
    return _map_steps(function, *inputs, fill=_fill_with_real_step)


# Private helpers of the public API.


def _fill_with_constant(sequence: Padded) -> Array:
    """Returns the values with 1.0 in the padding for floats, and 0 for other dtypes.

    1.0 gives no NaN in any operator, or in its gradient, and 0 is always a valid index.
    """
    values = jnp.asarray(sequence.values)
    fill_value = jnp.asarray(is_float(values), values.dtype)  # True becomes 1.0, and False 0.
    return jnp.where(append_axes(sequence.real_steps, values.ndim), values, fill_value)


def _fill_with_real_step(sequence: Padded) -> Array:
    """Returns the values with a copy of a real time step in the padding.

    No constant is safe for every function. Zeroing an infinite result in the padding afterwards is
    too late for the gradient of any weight that the function uses, since `0 * inf` is NaN.
    """
    values = _fill_with_constant(sequence)
    # Sizes are symbolic for export and in the proof for time steps, which take no gradient. The
    # proof would see the copy as one time step that depends on another.
    if any(map(jax.export.is_symbolic_dim, values.shape)) or not values.size:
        return values
    return _copy_step_into_padding(values, sequence.real_steps)


@proof.jit_as_declared  # What a row borrows goes only into its padding, which reaches no result.
def _copy_step_into_padding(values: Array, real_steps: Array) -> Array:
    """Fills each row's padding with its first time step. An empty row borrows another row's."""
    first_steps = jax.lax.stop_gradient(values[:, :1])
    has_steps, rows = real_steps[:, 0], jnp.arange(len(values))
    lender = jnp.where(has_steps, rows, len(values) - 1).min()
    # A masked sum picks the row, because JAX cannot index along an explicitly sharded axis.
    lent = zero_padded_steps(first_steps, rows == lender).sum(axis=0, keepdims=True)
    own_or_lent = jnp.where(
        append_axes(has_steps, values.ndim), first_steps, lent.astype(values.dtype)
    )
    return jnp.where(append_axes(real_steps, values.ndim), values, own_or_lent)


@proof.jit_as_declared  # Symbolic traces skip this check, so the proof must not compare it.
def _nan_if_bad_length(values: Array, lengths: Array) -> Array:
    return nan_rows(values, is_bad_length(lengths, values.shape[1]))


def _map_steps(
    function: Callable[..., Inputs],
    *inputs: Inputs,
    fill: Callable[[Padded], Array] = _fill_with_constant,
) -> Inputs:
    """Implements `each_step`. `fill` turns each `Padded` into the array that `function` gets."""
    sequences = list(filter(is_padded, leaves(inputs)))
    if not sequences:
        return function(*inputs)
    first, mismatched = sequences[0], _find_mismatched_rows(sequences)

    def to_padded(result: Array) -> Padded:
        if np.shape(result)[:2] != first.shape[:2]:
            raise ValueError(
                f"a function of each time step must keep the rows and steps {first.shape[:2]}, but "
                f"returned shape {np.shape(result)}. To reduce over time, use jaxnn.global_pool."
            )
        sequence = zero_padding(Padded(result, first.lengths))
        return sequence if mismatched is None else _invalidate_rows(sequence, mismatched)

    return jax.tree.map(to_padded, function(*map_padded(fill, inputs)))


def _indexes_only_features(index: tuple[Any, ...], ndim: int) -> bool:
    """Returns whether `index` leaves the batch and time axes of an array of rank `ndim` intact."""
    ints_and_arrays = [i for i in index if not isinstance(i, slice | None) and i is not ...]
    if len(ints_and_arrays) > 1 and any(np.ndim(i) for i in index):
        return False  # NumPy's advanced indexing may move the indexed axes to the front.
    if index and index[0] is ...:
        indexed_axes = sum(i is not None for i in index[1:])
        return indexed_axes <= ndim - 2
    return len(index) > 1 and all(isinstance(i, slice) and i == slice(None) for i in index[:2])


def _check_same_lengths(a: Padded, b: Padded) -> None:
    """Raises if the axes `(batch, time)` differ, or if the lengths are concrete and differ."""
    if a.shape[:2] != b.shape[:2]:
        raise ValueError(
            f"two Padded need the same batch and time axes, but have shapes {a.shape} and "
            f"{b.shape}. Pad both to the same length."
        )
    must_compare = a.lengths is not b.lengths and is_concrete(a.lengths) and is_concrete(b.lengths)
    if must_compare and not np.array_equal(a.lengths, b.lengths):
        raise ValueError(f"two Padded need equal lengths, but got {a.lengths} and {b.lengths}.")


def _apply_operator(operation: Callable[[Array, Array], Array], *operands: Inputs) -> Padded:
    """Applies an elementwise operator to two operands, of which at least one is a `Padded`."""
    sequences, shapes = list(filter(is_padded, operands)), list(map(np.shape, operands))
    shape = jnp.broadcast_shapes(*shapes)
    if any((s.ndim, s.shape[:2]) != (len(shape), shape[:2]) for s in sequences):
        raise ValueError(
            f"arithmetic on a Padded must keep its rows and steps, but the shapes are {shapes}. "
            "Pad both operands to the same length, and give them the same number of axes."
        )

    def to_padded(operand: Inputs) -> Inputs:
        """Makes a plain array operand a `Padded`, since it may hold NaN at padded time steps."""
        if is_padded(operand) or not np.ndim(operand):
            return operand
        return Padded(jnp.broadcast_to(jnp.asarray(operand), shape), sequences[0].lengths)

    return _map_steps(operation, *map(to_padded, operands))


# Pytrees that may contain a `Padded`.


def is_padded(value: object) -> bool:
    return isinstance(value, Padded)


def leaves(tree: Inputs) -> list[Inputs]:
    """Returns the leaves of `tree`, counting each `Padded` as one leaf."""
    return jax.tree.leaves(tree, is_leaf=is_padded)


def has_padding(tree: Inputs) -> bool:
    """Returns whether `tree` contains a `Padded`."""
    return any(map(is_padded, leaves(tree)))


def map_padded(function: Callable[[Padded], Inputs], tree: Inputs) -> Inputs:
    """Applies `function` to each `Padded` in `tree`, and leaves the arrays unchanged."""
    if is_array_type(type(tree)):  # The usual case, for which `tree.map` would be most of the cost.
        return tree
    return jax.tree.map(lambda a: function(a) if is_padded(a) else a, tree, is_leaf=is_padded)


def map_values(function: Callable[[Array], Array], tree: Inputs) -> Inputs:
    """Applies `function` to each array, and to the values of each `Padded`, in `tree`.

    The function sees zeros in the padding, so it must be safe for zeros, which `log` is not.
    """

    def apply(leaf: Inputs) -> Inputs:
        if is_padded(leaf):
            values = nan_if_mismatched(function(zero_padding(leaf).values), leaf)
            return zero_padding(_copy_mismatch_flag(leaf, Padded(values, leaf.lengths)))
        return function(leaf)

    return jax.tree.map(apply, tree, is_leaf=is_padded)


def strip_lengths(tree: Inputs) -> Inputs:
    """Replaces each `Padded` in `tree` by its values."""
    return map_padded(lambda padded: padded.values, tree)


def attach_lengths(tree: Inputs, real_steps: AnyArray, lengths: AnyArray = None) -> Inputs:
    """Turns each array in `tree` into a `Padded`.

    Args:
        tree: Arrays of shape `(batch, time, ...)`.
        real_steps: Booleans of shape `(batch, time)` that are false in the padding. If None, there
            is no padding, and `tree` is returned unchanged.
        lengths: The lengths, if they are known. Otherwise they are counted in `real_steps`, and a
            row whose padding is not at the end becomes NaN.
    """
    if real_steps is None:
        return tree
    for shape in map(np.shape, jax.tree.leaves(tree)):
        if shape[:2] != real_steps.shape:
            raise UnknownPaddingError(
                f"the padding mask has shape {real_steps.shape}, which does not match an array of "
                f"shape {shape}. A layer that changes or removes the time axis must say how, in "
                "output_steps(), and list its sublayers in parts()."
            )
    if lengths is None:
        real_steps = real_steps.astype(bool)
        lengths = real_steps.sum(axis=1, dtype=np.int32)
        has_data_after_padding = (real_steps[:, 1:] & ~real_steps[:, :-1]).any(axis=1)
        tree = nan_rows(tree, has_data_after_padding)
    return jax.tree.map(lambda array: Padded(array, lengths), tree)


def abstract_with_length(x: Inputs, length: int, axis: int = 1) -> Inputs:
    """Returns the shape and dtype of an array or a `Padded`, with size `length` along `axis`."""
    if is_padded(x):
        return Padded(abstract_with_length(x.values, length, axis), abstract_like(x.lengths))
    abstract = abstract_like(x)
    return abstract.update(shape=(*abstract.shape[:axis], length, *abstract.shape[axis + 1 :]))


# Zeroing the padding.


def zero_padded_steps(values: NumpyOrJaxArray, real_steps: NumpyOrJaxArray | None) -> Array:
    """Sets `values` to 0 where `real_steps` is false. The gradient there is 0, and never NaN."""
    if real_steps is None:
        return cast(Array, values)
    return jnp.where(append_axes(real_steps, values.ndim), values, np.zeros((), values.dtype))


def zero_padding(tree: Inputs) -> Inputs:
    """Sets the padding of each `Padded` in `tree` to 0."""

    def set_to_zero(sequence: Padded) -> Padded:
        if is_zero_padded(sequence):
            return sequence
        values = zero_padded_steps(as_numpy_or_jax("values", sequence.values), sequence.real_steps)
        return _copy_mismatch_flag(sequence, mark_zero_padded(Padded(values, sequence.lengths)))

    return map_padded(set_to_zero, tree)


def mark_zero_padded(sequence: Padded) -> Padded:
    """Records on `sequence` that its padding is 0, so that `zero_padding` can skip the work.

    The flag is not part of the pytree, so `jax.tree.map` and `jit` drop it.
    """
    vars(sequence)["_is_zero_padded"] = True
    return sequence


def is_zero_padded(value: object) -> bool:
    """Returns whether `value` has been flagged by `mark_zero_padded`."""
    return getattr(value, "_is_zero_padded", False)


def upcast_to_float32(tree: Inputs) -> Inputs:
    """Casts 16-bit floats to float32, and preserves the flag that `mark_zero_padded` sets."""

    def upcast_leaf(leaf: Inputs) -> Inputs:
        return mark_zero_padded(upcast_tree(leaf)) if is_zero_padded(leaf) else upcast_tree(leaf)

    return jax.tree.map(upcast_leaf, tree, is_leaf=is_padded)


# Invalid lengths. Compiled code cannot raise, so it makes the affected rows NaN.


def nan_rows(tree: PyTree, bad: Array) -> PyTree:
    """Puts NaN in the rows where `bad` is true, in each float array that has the batch axis."""

    def apply(array: Array) -> Array:
        has_float_rows = is_float(array) and array.shape[:1] == bad.shape
        return nan_where(array, append_axes(bad, array.ndim)) if has_float_rows else array

    return jax.tree.map(apply, tree)


def is_bad_length(lengths: AnyArray, time: int) -> AnyArray:
    """Returns, for each row, whether its length is negative or exceeds `time`."""
    lengths = lengths.astype(jnp.int32)
    return (lengths < 0) | (lengths > time)


def nan_for_bad_lengths(outputs: Inputs, x: Inputs) -> Inputs:
    """Makes a row of `outputs` NaN if its length is bad in `x`, or has become `INVALID_LENGTH`."""
    inputs = list(filter(is_padded, leaves(x)))
    masks = [is_bad_length(sequence.lengths, sequence.shape[1]) for sequence in inputs]
    for sequence in filter(is_padded, leaves(outputs)):
        if is_traced(sequence.lengths) and all(sequence.lengths is not a.lengths for a in inputs):
            masks.append(sequence.lengths.astype(jnp.int32) == INVALID_LENGTH)
    for shape in dict.fromkeys(bad.shape for bad in masks):  # A graph's arrays differ in rows.
        same_rows = (bad for bad in masks if bad.shape == shape)
        outputs = nan_rows(outputs, functools.reduce(operator.or_, same_rows))
    return outputs


def spoil_bad_rows(tree: Inputs) -> Inputs:
    """Makes each row with a bad traced length reach a loss as NaN, instead of as padding.

    All time steps of such a row become real. Floats become NaN, and integers become the largest
    one, which is no valid label or id.
    """

    def spoil(sequence: Padded) -> Padded:
        if not is_traced(sequence.lengths):
            return sequence
        bad = is_bad_length(sequence.lengths, sequence.shape[1])
        values = nan_rows(jnp.asarray(to_jax_dtype(sequence.values)), bad)
        if jnp.issubdtype(values.dtype, jnp.integer):
            largest = np.array(jnp.iinfo(values.dtype).max, values.dtype)
            values = jnp.where(append_axes(bad, values.ndim), largest, values)
        return Padded(values, jnp.where(bad, INVALID_LENGTH, sequence.lengths))

    return map_padded(spoil, tree)


def _check_concrete_lengths(sequence: Padded) -> None:
    """Raises if a length is negative or exceeds the time axis. Traced lengths are skipped."""
    if is_traced(sequence.lengths) or not is_concrete(sequence.lengths):
        return
    lengths, time = np.asarray(sequence.lengths), sequence.shape[1]
    if not jax.export.is_symbolic_dim(time) and (bad := is_bad_length(lengths, time)).any():
        _raise_if_any(lengths == INVALID_LENGTH)
        raise ValueError(
            f"lengths[{bad.argmax()}] is {lengths.flat[bad.argmax()]}, but a length must be from 0 "
            f"to the padded length, {time}."
        )


def _find_mismatched_rows(sequences: list[Padded]) -> Array | None:
    """Returns the rows whose traced lengths differ, now or earlier, or None if none can differ.

    Raises if concrete lengths differ or are bad.
    """
    first, masks = sequences[0], []
    _check_concrete_lengths(first)
    for other in sequences:
        _check_same_lengths(first, other)
        if other.lengths is not first.lengths and is_traced((first.lengths, other.lengths)):
            masks.append(jnp.asarray(first.lengths, int) != jnp.asarray(other.lengths, int))
        if _may_be_mismatched(other):
            masks.append(other.lengths == INVALID_LENGTH)
    return functools.reduce(operator.or_, masks) if masks else None


def _invalidate_rows(sequence: Padded, bad: Array) -> Padded:
    """Makes the `bad` rows NaN, or if the dtype has no NaN, gives them `INVALID_LENGTH`."""
    if jnp.issubdtype(sequence.dtype, jnp.inexact):
        values = nan_where(sequence.values, append_axes(bad, sequence.ndim))
        result = Padded(values, sequence.lengths)
    else:
        lengths = jnp.where(bad, INVALID_LENGTH, jnp.asarray(sequence.lengths, jnp.int32))
        result = Padded(sequence.values, lengths)
        vars(result)["_may_be_mismatched"] = True
    return mark_zero_padded(result) if is_zero_padded(sequence) else result


def _may_be_mismatched(value: object) -> bool:
    """Returns whether `_invalidate_rows` may have given a row of `value` an invalid length.

    The flag saves every other `Padded` the work of looking for such rows.
    """
    return is_padded(value) and getattr(value, "_may_be_mismatched", False)


def _copy_mismatch_flag(source: Padded, result: Padded) -> Padded:
    """Flags `result` if `source` is flagged, unless it has floats, which hold NaN instead."""
    if _may_be_mismatched(source) and not is_float(result):
        vars(result)["_may_be_mismatched"] = True
    return result


def nan_if_mismatched(values: Array, sequence: Padded) -> Array:
    """Puts NaN in the rows of `values` for which `sequence` combined different lengths."""
    if not _may_be_mismatched(sequence):
        return values
    return nan_rows(values, sequence.lengths == INVALID_LENGTH)


def raise_if_mismatched(value: Inputs) -> Inputs:
    """Returns `value`, but fails at run time if it is a `Padded` that combined different lengths.

    This is the last resort, for booleans and integers that are about to lose their lengths.
    """
    if not _may_be_mismatched(value):
        return value
    bad = value.lengths == INVALID_LENGTH

    def ask_host() -> Array:
        return (
            jax.pure_callback(_raise_if_any, abstract_like(bad), bad, vmap_method="expand_dims")
            | bad
        )

    bad = jax.lax.cond(bad.any(), ask_host, lambda: bad)
    # The values depend on the check, or else the compiler would drop it.
    return Padded(zero_padded_steps(value.values, ~bad), value.lengths)


def _raise_if_any(is_mismatched: AnyArray) -> AnyArray:
    if np.asarray(is_mismatched).any():
        raise ValueError(
            "two Padded need equal lengths, but compiled code combined sequences whose lengths "
            "differ. Give both the same lengths, or compare the arrays that filled() returns."
        )
    return is_mismatched


def combine_branches(
    function: Callable[[list[Array]], Array], branches: Sequence[Inputs]
) -> Inputs:
    """Merges the outputs of parallel layers with `function`, such as a sum or a concatenation.

    Either every output is a `Padded`, or none is. A row whose length differs between the
    branches becomes NaN.
    """
    if not any(map(is_padded, branches)):
        return function(list(branches))
    shapes = [a.shape[:2] if is_padded(a) else "no time axis" for a in branches]
    if len(set(shapes)) > 1:
        raise UnknownPaddingError(
            f"branches that are joined need the same time steps, but have {shapes}."
        )
    merged = Padded(function(strip_lengths(list(branches))), branches[0].lengths)
    for branch in branches:
        if branch.lengths is not branches[0].lengths:
            differs = branch.lengths.astype(int) != branches[0].lengths.astype(int)
            merged = _invalidate_rows(merged, differs)
    return merged
