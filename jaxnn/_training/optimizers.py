"""What training needs to know of optax's optimizers."""

import contextlib
import re
from collections.abc import Callable, Iterator

import jax
import optax

from jaxnn._core.arrays import select, widen
from jaxnn._core.types import Array, Optimizer, Params, PyTree, Unchecked

DEFAULT_RATE = 1e-3
DEFAULT = optax.adam(DEFAULT_RATE)  # One object, so that every fit shares its loop.


def check(optimizer: Unchecked) -> None:
    if not (hasattr(optimizer, "init") and hasattr(optimizer, "update")):
        raise TypeError(f"optimizer must be one such as optax.adam(1e-3), but got {optimizer!r}.")


def _float32_at_least(tree: PyTree) -> PyTree:
    # In bfloat16 Adam's second moment never decays, and in float16 its epsilon is 0.
    return jax.tree.map(widen, tree)


@contextlib.contextmanager
def _noted() -> Iterator[None]:
    try:
        yield
    except Exception as error:
        error.add_note(
            "This arose in the optimizer. It gets the model's own params, with None at frozen "
            "leaves, so one that needs another kind, such as lookahead, needs a loop of your own."
        )
        raise


def start(optimizer: Optimizer, trainable: Params) -> PyTree:
    with _noted():
        return optimizer.init(_float32_at_least(trainable))


def update(
    optimizer: Optimizer,
    grads: Params,
    opt_state: PyTree,
    trainable: Params,
    value: Array,
    value_fn: Callable[[Params], Array],
) -> tuple[Params, PyTree]:
    """The updates and the next state. The optimizer gets each extra argument that it accepts."""
    grads, trainable = _float32_at_least((grads, trainable))
    extras = {"value": value, "grad": grads, "value_fn": value_fn}
    with _noted():
        while True:  # A signature does not tell, since a chain passes on what its links refuse.
            try:
                return optimizer.update(grads, opt_state, trainable, **extras)
            except TypeError as error:
                refused = re.search(r"unexpected keyword argument '(\w+)'", str(error))
                if not refused or extras.pop(refused[1], None) is None:
                    raise


def _states(opt_state: PyTree, name: str) -> list[PyTree]:
    """The parts of a state that have the type of this name, outermost first."""
    nodes = jax.tree.leaves(opt_state, is_leaf=lambda node: type(node).__name__ == name)
    return [node for node in nodes if type(node).__name__ == name]


def skipped(opt_state: PyTree) -> Array | None:
    """How many steps `optax.apply_if_finite` has skipped. None: it is not in use."""
    return next((own.total_notfinite for own in _states(opt_state, "ApplyIfFiniteState")), None)


def evaluation_params(opt_state: PyTree, trainable: Params) -> Params:
    """Some optimizers train at another point than the one that they mean."""
    meant = trainable
    for own in _states(opt_state, "SAMState"):
        meant = select(own.steps_since_sync == 0, meant, _matching(own.cache, meant))
    for own in _states(opt_state, "ScheduleFreeState"):
        own = own._replace(z=_matching(own.z, meant))
        meant = optax.contrib.schedule_free_eval_params(own, _float32_at_least(meant))
    return jax.tree.map(
        lambda new, old: new if new is old else new.astype(old.dtype), meant, trainable
    )


def _matching(part: PyTree, params: Params) -> Params:
    """`part` of a masked optimizer's state, with the params themselves where it has nothing."""
    return jax.tree.map(
        lambda p, own: own.astype(p.dtype) if hasattr(own, "dtype") else p, params, part
    )


def with_settings(opt_state: PyTree, fresh: PyTree) -> PyTree:
    """`opt_state` with the hyperparameters of `fresh`, where optax keeps them in the state."""

    def one(own: PyTree, new: PyTree) -> PyTree:
        return own._replace(hyperparams=new.hyperparams) if hasattr(own, "hyperparams") else own

    return jax.tree.map(one, opt_state, fresh, is_leaf=lambda node: hasattr(node, "hyperparams"))
