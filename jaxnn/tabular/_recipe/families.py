"""Chooses the models to train on a table, and scales their training down to a compute budget.

A family is one architecture with several hyperparameter settings, which are trained together.
Compute is measured in multiply-adds: one row passing through one weight of a network.
"""

import dataclasses
import itertools
import math
from collections.abc import Sequence
from typing import NamedTuple

from jaxnn._core import checks
from jaxnn.tabular._recipe.data import TrainingData
from jaxnn.tabular._recipe.folds import NUM_FOLDS


class Setting(NamedTuple):
    """The hyperparameters that vary within a family."""

    weight_decay: float
    frequency_scale: float  # The standard deviation of the initial frequencies of `Family.waves`.


class Family(NamedTuple):
    """An architecture, its training schedule, and the settings to try.

    Attributes:
        hidden: The widths of the hidden layers.
        bins: The number of quantile bins per numeric feature.
        waves: The number of frequencies at which each numeric feature is encoded as sinusoids.
        learning_rate: The peak learning rate.
        cycle_epochs: The number of epochs in each cycle of the learning rate.
        settings: One network is trained per setting and fold.
        batch_size: 0 until `choose_families` sets it.
    """

    hidden: tuple[int, ...]
    bins: int
    waves: int
    learning_rate: float
    cycle_epochs: tuple[int, ...]
    settings: tuple[Setting, ...]
    batch_size: int = 0


# In these templates, `cycle_epochs` holds the maximum total, which `_fit_to_budget` splits up.
# Each setting is `Setting(weight_decay, frequency_scale)`.
_LINEAR = Family(
    hidden=(),
    bins=0,
    waves=0,
    learning_rate=0.02,
    cycle_epochs=(48,),
    settings=(Setting(0.01, 0.0), Setting(0.3, 0.0), Setting(1.5, 0.0)),
)
_SMOOTH_MLP = Family(
    hidden=(128, 64),
    bins=0,
    waves=4,
    learning_rate=0.01,
    cycle_epochs=(96,),
    settings=(Setting(0.2, 0.3), Setting(1.5, 0.05)),
)
_BINNED_MLP = _SMOOTH_MLP._replace(
    bins=16, waves=8, settings=(Setting(0.15, 2.0), Setting(0.8, 0.5))
)
_SMALL_TABLE_ROWS = 400  # This many rows are too few to fill the bins of `_BINNED_MLP`.
MANY_CLASSES = 500  # With more classes, the logits cost more than the rest of a network.
_COMPUTE_PER_FAMILY = 2.2e11  # A family may exceed this budget in order to reach `_MIN_EPOCHS`.
_MIN_EPOCHS = 12
# The speed of a slow core. It is only an estimate: the clock enforces the user's time limit.
_COMPUTE_PER_SECOND = 4e9
_MAX_WEIGHTS = 10**8


@dataclasses.dataclass(frozen=True)
class TrainOptions:
    """The user's options for `tabular.train`. None selects the default."""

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
            checks.optional_integer(f"the option {name}", getattr(self, name))
        if isinstance(self.hidden, int):
            raise TypeError(f"hidden must be a list of widths, such as [{self.hidden}].")
        for width in () if self.hidden is None else self.hidden:
            checks.integer("a width in the option hidden", width)


def choose_families(data: TrainingData, options: TrainOptions) -> list[Family]:
    """Returns the families to train, from the smallest network to the largest."""
    mlps = [_SMOOTH_MLP] if len(data.y) <= _SMALL_TABLE_ROWS else [_SMOOTH_MLP, _BINNED_MLP]
    families = [_LINEAR, *mlps]
    if data.num_classes > MANY_CLASSES:
        families = mlps = [_SMOOTH_MLP]
    if options.hidden is not None:
        hidden = tuple(map(int, options.hidden))
        families = [family._replace(hidden=hidden) for family in mlps] if hidden else [_LINEAR]
    families = sorted(families, key=lambda family: _count_weights(data, family))
    num_weights = _count_weights(data, families[-1])
    if num_weights > _MAX_WEIGHTS:
        raise ValueError(
            f"a network would have {num_weights:,} weights, and the limit is {_MAX_WEIGHTS:,}. "
            "Give smaller widths in the option hidden."
        )
    scaled = (_fit_to_budget(data, f, options, is_required=f is families[0]) for f in families)
    return [family for family in scaled if family]


def _count_weights(data: TrainingData, family: Family) -> int:
    input_layer = data.encoding.make_input_layer(family.bins, family.waves)
    sizes = [input_layer.out_features, *family.hidden, data.num_classes or 1]
    return sum(a * b for a, b in itertools.pairwise(sizes))


def _fit_to_budget(
    data: TrainingData, family: Family, options: TrainOptions, *, is_required: bool
) -> Family | None:
    """Sets a family's batch size, and reduces its epochs and then its settings to fit the budget.

    Returns None if the family is optional, and one epoch would take over half of the time limit.
    """
    rows, num_weights = data.rows_per_epoch, _count_weights(data, family)
    # The default is a power of two from 32 to 1024 that gives at most 48 steps per epoch if it can.
    default_batch_size = min(max(2 ** (rows // 48).bit_length(), 32), 1024)
    batch_size = min(rows, options.batch_size or default_batch_size)
    # Overheads: each training step costs as much as 64 more rows, each row as much as 4,000 more
    # weights, and each logit as much as 100 weights.
    row_cost = num_weights + 4000 + 100 * data.num_classes
    epoch_cost = NUM_FOLDS * rows * (1 + 64 / batch_size) * row_cost
    if not is_required and epoch_cost > _COMPUTE_PER_SECOND * (options.seconds or math.inf) / 2:
        return None
    # Keep the settings that reach `_MIN_EPOCHS` within twice the budget, and within 2**22 weights.
    affordable_settings = int(2 * _COMPUTE_PER_FAMILY / (epoch_cost * _MIN_EPOCHS))
    settings = family.settings[: max(1, min(affordable_settings, 2**22 // num_weights))]
    affordable_epochs = int(_COMPUTE_PER_FAMILY / (epoch_cost * len(settings)))
    epochs = min(family.cycle_epochs[0], max(affordable_epochs, _MIN_EPOCHS))
    epochs = min(epochs, options.epochs or epochs)
    return family._replace(
        settings=settings,
        batch_size=batch_size,
        learning_rate=options.learning_rate or family.learning_rate,
        cycle_epochs=_split_into_cycles(epochs, math.ceil(rows / batch_size)),
    )


def _split_into_cycles(epochs: int, steps_per_epoch: int) -> tuple[int, ...]:
    """Splits the epochs into cycles, each about twice as long as all earlier cycles together.

    If there are several cycles, the first has at least 30 training steps.
    """
    earlier = epochs // 3
    if earlier * steps_per_epoch < 30:
        return (epochs,)
    return (*_split_into_cycles(earlier, steps_per_epoch), epochs - earlier)
