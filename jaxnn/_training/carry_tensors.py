"""A carry as a checkpoint's named tensors, and back."""

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Sharding

from jaxnn._core.arrays import is_key, key_bits
from jaxnn._core.types import Leaf, PyTree
from jaxnn._files import formats
from jaxnn._files.stores import Stored
from jaxnn._training.carry import Carry

# The parts that the files of earlier releases may lack. They start from zeros.
_ADDED_PARTS = ("first_epoch/", "rounding/", "skips/")


def _parts(carry: Carry) -> dict[str, PyTree]:
    """A carry under the names of `formats.RUN_PARTS`."""
    now, terms = carry.train_state, dict(carry.epoch_sums)
    parts = carry._asdict() | vars(now) | {"epoch_loss": terms.pop("loss"), "epoch_terms": terms}
    return {name: parts[name] for name in formats.RUN_PARTS}


def tensor_names(carry: Carry, prefix: str) -> list[str]:
    """The name of each leaf, in the carry's own order."""
    leaves, structure = jax.tree.flatten(carry)
    numbered = _parts(jax.tree.unflatten(structure, range(len(leaves))))
    names = {
        number: f"{prefix}{part}/{i}"
        for part, tree in numbered.items()
        for i, number in enumerate(jax.tree.leaves(tree))
    }
    return [names[number] for number in range(len(leaves))]


def job_prefix(number: int) -> str:
    return f"job{number}/" if number else ""


def part_of(stored: Stored, part: str) -> list[str]:
    """The names of a part's tensors, in order."""
    return [f"{part}/{i}" for i in range(sum(n.startswith(f"{part}/") for n in stored.outlines))]


def restored(like: Carry, stored: Stored, prefix: str) -> Carry | None:
    """The stored carry, with the types and the placement of `like`. None: it does not fit."""
    (leaves, structure), names = jax.tree.flatten(like), tensor_names(like, prefix)
    parts = tuple(f"{prefix}{part}/" for part in formats.RUN_PARTS)
    # Before a run kept statistics for its average, it had only those that train.
    sources = [
        n if n in stored.outlines else n.replace("evaluation_state/", "state/") for n in names
    ]
    wanted = {
        source: key_bits(leaf)
        for source, leaf in zip(sources, leaves, strict=True)
        if source in stored.outlines or not source.removeprefix(prefix).startswith(_ADDED_PARTS)
    }
    shapes = {name: a.shape for name, a in stored.outlines.items() if name.startswith(parts)}
    if shapes != {name: bits.shape for name, bits in wanted.items()}:
        return None
    tensors = stored.read({name: _where(bits) for name, bits in wanted.items()})

    def one(name: str, source: str, leaf: Leaf) -> Leaf:
        if source not in tensors:
            return jnp.zeros_like(leaf)
        tensor, dtype = tensors[source], key_bits(leaf).dtype
        if isinstance(tensor, np.ndarray):
            tensor = jnp.asarray(np.array(tensor, dtype))
        elif name != source:  # Each leaf is updated in place, so none may be another.
            tensor = tensor.copy()
        return as_keys_like(tensor.astype(dtype), leaf)

    return jax.tree.unflatten(structure, map(one, names, sources, leaves))


def _where(array: jax.Array) -> Sharding | None:
    return array.sharding if array.committed else None


def as_keys_like(bits: Leaf, like: Leaf) -> Leaf:
    return jax.random.wrap_key_data(bits, impl=jax.random.key_impl(like)) if is_key(like) else bits
