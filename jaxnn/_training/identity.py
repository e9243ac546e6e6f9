"""Refuses a checkpoint that comes from another run."""

from collections.abc import Iterator

import jax

from jaxnn._core.types import Json, Params, State
from jaxnn._files.formats import Identity
from jaxnn._layers.wrappers import LowPrecision
from jaxnn._model.structure import places
from jaxnn._training import fingerprint, probes
from jaxnn._training.carry import Carry
from jaxnn._training.results import kept_weights
from jaxnn._training.trainer import Trainer


def of(trainer: Trainer, exact: Json = None, stored: Identity | None = None) -> Identity:
    config, carry, environment = trainer.config, trainer.whole_carry(), fingerprint.environment()
    first = carry if config.group is None else jax.tree.map(lambda leaf: leaf[0], carry)
    rows = fingerprint.example(trainer, stored["example"] if stored else None)
    is_same_place = stored and stored["environment"] == environment
    identity: Json = {
        "exact": exact or fingerprint.exact(trainer, carry),
        **_summary(carry.train_state.params, carry.train_state.state),
        "environment": environment,
        "digests": fingerprint.digests(trainer, first, rows),
        "probes": stored["probes"]
        if stored and is_same_place
        else probes.probes(config, first, rows),
        "example": None if config.rows else [list(array.shape) for array in rows.arrays],
    }
    if trainer.loader:
        identity["first_batch"] = trainer.loader.first_hashes
    return identity


def _summary(params: Params, state: State) -> dict[str, list[float]]:
    start, positive = fingerprint.sketches(params, state)
    signed = fingerprint.signed_sums(params, state)
    return {"start": start, "start_positive": positive, "start_signed": signed}


def compared(trainer: Trainer, stored: Identity) -> tuple[Identity, str | None]:
    """This run's identity. If only probes could compare the functions, also the reason."""
    exact, doubt = fingerprint.exact(trainer, trainer.whole_carry()), None
    for name in exact | stored["exact"]:
        if exact.get(name) != stored["exact"].get(name):
            raise another(name)
    if (
        trainer.loader
        and "first_batch" in stored
        and not trainer.loader.gives_rows(stored["first_batch"])
    ):
        raise another("first batch", " If the loader is random, give it a seed.")
    identity = of(trainer, exact, stored)
    if identity["environment"] == stored["environment"]:
        ours, theirs = identity["digests"], stored["digests"]
        changed = [name for name in ours | theirs if ours.get(name) != theirs.get(name)]
    else:
        before, now = stored["environment"] or {}, fingerprint.environment()
        others = ", ".join(name for name in now if before.get(name) != now[name])
        doubt = f"with another {others}" if before else "by an earlier jaxnn"
        # Where 16-bit results are rounded depends on the versions.
        layers = (place.layer for place in places(trainer.config.task.body))
        is_coarse = any(isinstance(layer, LowPrecision) for layer in layers)
        tolerances = {"model's function": 3e-2} if is_coarse else {}
        changed = [
            name
            for name, values in identity["probes"].items()
            if not probes.agree(values, stored["probes"][name], tolerances.get(name, 3e-4))
        ]
    if changed:
        raise another(changed[0])
    return identity, doubt


def compare_starts(trainer: Trainer, ours: Json, stored: Json, carry: Carry) -> None:
    def accepted() -> Iterator[Json]:
        yield stored
        # Passing a run's own result back in, to go on from it, names the same run.
        yield _summary(carry.train_state.params, carry.train_state.state)
        yield _summary(*kept_weights(trainer.config, carry))

    def agrees(theirs: Json) -> bool:
        """The files of earlier releases lack the last two."""
        return (
            probes.agree(ours["start"], theirs["start"])
            and probes.agree(
                ours["start_positive"], theirs["start_positive"] or ours["start_positive"]
            )
            and fingerprint.are_close(
                ours["start_signed"], theirs.get("start_signed", ours["start_signed"])
            )
        )

    if not any(map(agrees, accepted())):
        raise another("set of starting params or state")


def with_start_of(stored: Json, ours: Json) -> Identity:
    """A resumed run keeps the start that the file has."""
    identity: Json = {name: value for name, value in ours.items() if not name.startswith("start")}
    return identity | {name: value for name, value in stored.items() if name.startswith("start")}


def another(what: str, hint: str = "") -> ValueError:
    return ValueError(
        f"it comes from another run, with a different {what}. It was left alone.{hint} To start "
        "afresh, delete it or choose another path. To go on from it with other options, pass "
        "load_train_state(path, model, optimizer) as the params, with a new checkpoint."
    )
