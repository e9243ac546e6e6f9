"""The recipe's settings, and how they are cut down to fit a table's size."""

import dataclasses
import itertools
import math
from collections.abc import Sequence

from jaxnn._core import checks
from jaxnn.tabular._recipe.folds import RUNS
from jaxnn.tabular._recipe.members import MANY_CLASSES, Family, Problem

_LINEAR = Family((), 0, 0, 0.02, 0, (48,), ((0.01, 0.0), (0.3, 0.0), (1.5, 0.0)))
_SMOOTH = Family((128, 64), 0, 4, 0.01, 0, (96,), ((0.2, 0.3), (1.5, 0.05)))
_SHARP = Family((128, 64), 16, 8, 0.01, 0, (96,), ((0.15, 2.0), (0.8, 0.5)))
_FEW_ROWS = 400  # Too few to fill the bins of `_SHARP`.
# Work is counted in rows times weights. A family may take this much, or this many epochs.
_WORK, _FEWEST_EPOCHS = 2.2e11, 12
_WORK_A_SECOND = 4e9  # Of a slow core. It only plans for `seconds`, which the clock enforces.
_MOST_WEIGHTS = 10**8


@dataclasses.dataclass(frozen=True)
class Choices:
    """The user's options. None leaves one to the recipe."""

    seconds: float | None
    hidden: Sequence[int] | None
    epochs: int | None
    learning_rate: float | None
    batch_size: int | None

    def __post_init__(self) -> None:
        for name in ("seconds", "learning_rate"):
            if getattr(self, name) is not None:
                checks.number(f"the option {name}", getattr(self, name), "finite and above 0")
        for name in ("epochs", "batch_size"):
            checks.optional_count(f"the option {name}", getattr(self, name))
        if isinstance(self.hidden, int):
            raise TypeError(f"hidden must be a list of widths, such as [{self.hidden}].")
        for width in () if self.hidden is None else self.hidden:
            checks.count("a width in the option hidden", width)


def plan(problem: Problem, choices: Choices) -> list[Family]:
    networks = [_SMOOTH] if len(problem.y) <= _FEW_ROWS else [_SMOOTH, _SHARP]
    families = [_LINEAR, *networks]
    if problem.classes > MANY_CLASSES:  # Their logits cost more than the rest of any member.
        families = networks = [_SMOOTH]
    if choices.hidden is not None:
        hidden = tuple(map(int, choices.hidden))
        families = [family._replace(hidden=hidden) for family in networks] if hidden else [_LINEAR]
    sized = sorted(families, key=lambda family: _weights(problem, family))
    if (most := _weights(problem, sized[-1])) > _MOST_WEIGHTS:
        raise ValueError(
            f"a network would have {most:,} weights, and the limit is {_MOST_WEIGHTS:,}. Give "
            "smaller widths in the option hidden."
        )
    fitted = (_fitted(problem, family, choices, needed=family is sized[0]) for family in sized)
    return [family for family in fitted if family]


def _weights(problem: Problem, family: Family) -> int:
    first = problem.encoding.layer(family.bins, family.waves)
    sizes = [first.width, *family.hidden, problem.classes or 1]
    return sum(a * b for a, b in itertools.pairwise(sizes))


def _fitted(problem: Problem, family: Family, choices: Choices, *, needed: bool) -> Family | None:
    rows, weights = problem.rows_of_a_run, _weights(problem, family)
    batch = min(rows, choices.batch_size or min(max(2 ** (rows // 48).bit_length(), 32), 1024))
    # A step costs as much as 64 more rows, a row as 4,000 more weights, and a logit as 100.
    epoch = RUNS * rows * (1 + 64 / batch) * (weights + 4000 + 100 * problem.classes)
    if not needed and epoch > _WORK_A_SECOND * (choices.seconds or math.inf) / 2:
        return None
    most = min(int(2 * _WORK / (epoch * _FEWEST_EPOCHS)), 2**22 // weights)
    members = family.members[: max(1, most)]
    epochs = min(family.cycles[0], max(int(_WORK / (epoch * len(members))), _FEWEST_EPOCHS))
    return family._replace(
        members=members,
        batch=batch,
        rate=choices.learning_rate or family.rate,
        cycles=_cycles(min(epochs, choices.epochs or epochs), math.ceil(rows / batch)),
    )


def _cycles(epochs: int, steps: int) -> tuple[int, ...]:
    """Each is about twice as long as all before it, and the first has 30 steps at least."""
    earlier = epochs // 3
    return (*_cycles(earlier, steps), epochs - earlier) if earlier * steps >= 30 else (epochs,)
