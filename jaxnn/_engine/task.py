"""Combines a model with its loss and metrics, and picks defaults that suit its final activation.

A final softmax or sigmoid is split off the model, so that the loss can work from logits. The
outputs of the remaining model are called scores. Losses and metrics are computed as sums over rows
(examples), which can be added across batches and are turned into means only at the end.
"""

import dataclasses
import functools
from collections.abc import Callable, Collection, Iterable
from typing import cast

import jax
import jax.numpy as jnp
import numpy as np

from jaxnn._core import input_specs, masked_rows, padded, sums
from jaxnn._core.caching import memoize
from jaxnn._core.input_specs import InputSpec
from jaxnn._core.types import AnyArray, Array, Inputs, Loss, MetricValues, PyTree
from jaxnn._data.rows import Rows
from jaxnn._model import structure
from jaxnn._model.extras import Extras
from jaxnn._model.function import Model, as_layer
from jaxnn._model.layer import Layer
from jaxnn._model.traits import Traits, function_traits
from jaxnn.layers._activation import apply_final_activation
from jaxnn.losses import _means as means
from jaxnn.losses import _term_factors as term_factors
from jaxnn.losses._functions import sigmoid_cross_entropy, softmax_cross_entropy
from jaxnn.losses._means import LossSums
from jaxnn.metrics import _user_metrics as user_metrics
from jaxnn.metrics._function_names import as_name_or_metric, is_built_in_metric
from jaxnn.metrics._names import (
    RANKING_METRICS,
    Metric,
    get_metric_input_spec,
    metric_by_name,
    multilabel_variant,
)

# What the `metrics` argument of `evaluate` and `fit` accepts.
OneMetric = str | Metric | Callable[..., Array]
MetricsOption = Iterable[OneMetric] | OneMetric | None
# Each metric's summed statistics by name. The key "loss" holds a dict of each loss term's sums.
MetricSums = dict[str, PyTree]


@dataclasses.dataclass(frozen=True)
class Task:
    """A model with its loss and metrics. Equal tasks share compiled code.

    A loss may return a dict of named terms. In the methods, `weights` are sample weights, and
    `term_weights` holds separate sample weights for some of the terms or built-in metrics, by name.

    Attributes:
        model: The model without its final activation. Its outputs are the scores.
        final_activation: The name of the activation that was split off, if any.
        loss: The loss function.
        loss_reads_scores: Whether the loss takes the scores, rather than the model's outputs after
            the final activation.
        named_metrics: The built-in metrics, which were requested by name.
        user_metrics: The metrics that were passed as `Metric` objects.
        names: "loss", followed by the names of all the metrics in the requested order.
        loss_traits: What the loss declares, if anything, such as that rows are independent.
    """

    model: Layer
    final_activation: str | None
    loss: Loss
    loss_reads_scores: bool
    named_metrics: tuple[Metric, ...]
    user_metrics: tuple[Metric, ...]
    names: tuple[str, ...]
    loss_traits: Traits | None

    def __hash__(self) -> int:
        return self._hash

    @functools.cached_property
    def _hash(self) -> int:
        return hash((self.model, self.loss, self.names))

    @functools.cached_property
    def has_user_loss(self) -> bool:
        """Whether the loss is the user's own function, rather than a built-in one."""
        return means.get_loss_input_spec(self.loss) is None

    @functools.cached_property
    def takes_ragged_rows(self) -> bool:
        """Whether the arrays may have different numbers of rows, like a graph's nodes and edges."""
        return structure.model_traits(self.model).mixes_rows

    @property
    def loss_is_rowwise(self) -> bool:
        """Whether the loss declares that it is independent across rows.

        Any other loss may compare rows with each other, so its batches never get padding rows.
        """
        return self.loss_traits is not None and self.loss_traits.rowwise is True

    @functools.cached_property
    def _has_user_code(self) -> bool:
        """Whether user code, which may change, keeps `memoize` from caching this between calls."""
        # `make_task` replaces a partial whose options are plain numbers. One that remains may hold
        # arrays.
        has_array_options = type(self.loss) is functools.partial
        is_custom = self.has_user_loss or has_array_options or bool(self.user_metrics)
        return is_custom or self.model._has_user_code

    @functools.cached_property
    def expected_inputs(self) -> tuple[InputSpec, ...]:
        """The distinct kinds of outputs and targets that the built-in loss and metrics expect."""
        specs = [
            means.get_loss_input_spec(self.loss),
            *(get_metric_input_spec(m) for m in self.named_metrics),
        ]
        return tuple(dict.fromkeys(filter(None, specs)))

    def expected_inputs_with_weights(self, rows: Rows) -> list[tuple[InputSpec, AnyArray]]:
        """Pairs each of the `expected_inputs` with the sample weights under which it is read."""
        if not rows.term_weights:
            return [(spec, rows.weights) for spec in self.expected_inputs]
        specs = {"loss": means.get_loss_input_spec(self.loss)}
        specs |= {metric.name: get_metric_input_spec(metric) for metric in self.named_metrics}
        own = rows.term_weights
        return [(spec, own.get(name, rows.weights)) for name, spec in specs.items() if spec]

    def _without_metrics(self, names: Iterable[str]) -> list[str]:
        """Returns the keys of `term_weights` that are not the names of built-in metrics."""
        return [name for name in names if all(name != m.name for m in self.named_metrics)]

    @property
    def ranking_metrics(self) -> tuple[Metric, ...]:
        """The built-in metrics that sort all the scores at once, and so have no sums."""
        return tuple(m for m in self.named_metrics if m.name in RANKING_METRICS)

    @property
    def summed_metrics(self) -> tuple[Metric, ...]:
        """The other built-in metrics, whose sums have the same shape for any number of rows."""
        return tuple(m for m in self.named_metrics if m.name not in RANKING_METRICS)

    def _to_loss_inputs(self, scores: Inputs) -> Inputs:
        if self.loss_reads_scores:
            return scores
        return apply_final_activation(self.final_activation, scores)

    def loss_sums(
        self,
        scores: Inputs,
        y: Inputs,
        weights: Array | None,
        term_weights: dict[str, Array] | None = None,
    ) -> dict[str, LossSums]:
        """Returns the weighted sums of each loss term over the rows."""
        outputs = self._to_loss_inputs(scores)
        if term_weights and weights is not None:  # `weights` masks the padding rows.
            own = {name: term_weights[name] for name in self._without_metrics(term_weights)}
            terms = means.loss_sums_with_term_weights(
                self.loss, outputs, y, weights, own or {"loss": weights}
            )
        else:
            terms = means.loss_sums(self.loss, outputs, y, weights)
        for name in terms:
            if name in self.names[1:] or name.startswith("val_"):
                raise ValueError(f"the loss's term {name!r} has a metric's name. Rename it.")
        return terms

    def objective_terms(
        self, scores: Inputs, y: Inputs, weighted_terms: Collection[str]
    ) -> list[str]:
        """Returns the names of the terms that the total loss adds up, in the order of their sums.

        `weighted_terms` are the keys of `term_weights`. Raises if they do not fit the loss.
        """
        outputs = jax.eval_shape(self._to_loss_inputs, scores)
        find_factors = term_factors.find_term_factors
        weighted_terms = self._without_metrics(weighted_terms) or ["loss"]
        return sorted(jax.eval_shape(lambda: find_factors(self.loss, outputs, y, weighted_terms)))

    def loss_terms(self, scores: Inputs, y: Inputs) -> dict[str, Inputs]:
        """Returns the unweighted loss terms. A term with a value per time step is a `Padded`."""
        return means.unweighted_terms(self.loss, self._to_loss_inputs(scores), y)

    def metric_sums(
        self,
        scores: Inputs,
        y: Inputs,
        weights: Array | None,
        term_weights: dict[str, Array] | None = None,
    ) -> MetricSums:
        """Returns the sums over the rows for the loss and for all but the ranking metrics."""
        totals: MetricSums = {"loss": self.loss_sums(scores, y, weights, term_weights)}
        totals |= self.statistics(self.summed_metrics, scores, y, weights, term_weights)
        if self.user_metrics:
            dtype = totals["loss"]["loss"].weight.dtype
            totals |= self._user_metric_sums(scores, y, weights, dtype)
        return totals

    def statistics(
        self,
        metrics: Iterable[Metric],
        scores: Inputs,
        y: Inputs,
        weights: Array | None,
        term_weights: dict[str, Array] | None = None,
    ) -> MetricSums:
        """Returns the statistics of some of the built-in metrics, by name."""
        found: MetricSums = {}
        for metric in metrics:
            predictions = scores
            if get_metric_input_spec(metric) == input_specs.REGRESSION:
                predictions = apply_final_activation(self.final_activation, scores)
            own_weights = weights
            if term_weights and weights is not None and metric.name in term_weights:
                own_weights = sums.apply_mask(weights, term_weights[metric.name])
            arguments = input_specs.padding_to_weights(predictions, y, own_weights)
            found[metric.name] = metric.statistics(*arguments)
        return found

    def _user_metric_sums(
        self, scores: Inputs, y: Inputs, weights: Array | None, dtype: np.dtype
    ) -> MetricSums:
        """Computes the user's metrics, passing them float weights in the shape of the loss."""
        terms = self.loss_terms(scores, y)
        term = terms["loss" if "loss" in terms else min(terms)]  # Gives the shape and the lengths.
        outputs = apply_final_activation(self.final_activation, scores)
        values = sums.row_weights(means.weights_without_padding(term, weights), term.shape).astype(
            dtype
        )
        metric_weights = padded.Padded(values, term.lengths) if padded.is_padded(term) else values
        return {
            metric.name: user_metrics.compute_metric_sums(metric, outputs, y, metric_weights)
            for metric in self.user_metrics
        }

    def metrics(self, totals: MetricSums) -> MetricValues:
        """Turns the sums from `metric_sums` into the final loss and metric values."""
        terms = {name: means.reported_mean(name, term) for name, term in totals["loss"].items()}
        metrics = self.named_metrics + self.user_metrics
        return terms | {metric.name: metric.finalize(totals[metric.name]) for metric in metrics}

    def order_names(self, names: Iterable[str]) -> list[str]:
        """Orders result names: "loss", the other loss terms, then the metrics as requested."""
        return ["loss", *(name for name in names if name not in self.names), *self.names[1:]]


def side_output_sums(
    side_outputs: Extras | None, scores: Inputs, rows: Rows, weights: Array | None
) -> dict[str, LossSums]:
    """Converts the losses and logs that layers added into sums that can be added across batches.

    These are the side outputs. A loss with one value per row is weighted like that row. Any other
    side output describes the batch, and counts once for each row with nonzero weight.

    Args:
        side_outputs: What the layers added while they computed `scores`.
        scores: The model's outputs, whose sequences may have been truncated.
        rows: The batch, or the slice of it, that the model ran on.
        weights: The sample weights of the loss, before any truncation.
    """
    if not side_outputs:
        return {}
    if weights is not None and weights.ndim > 1:
        weights = _weight_of_each_row(weights, scores, rows.y)
    count = rows.size if weights is None else sums.nonzero_mask(weights).sum()

    def sum_batch_value(value: Array) -> LossSums:
        counts = jnp.full(value.shape, count, value.dtype)
        # The three sums are the weighted total, the total weight and the number of rows.
        return LossSums(jnp.stack([sums.apply_weights(value, counts), counts, counts], axis=-1))

    losses = {
        name: means.sum_term(value, weights) if value.ndim else sum_batch_value(value)
        for name, value in side_outputs.losses.items()
    }
    return losses | {name: sum_batch_value(value) for name, value in side_outputs.logs.items()}


def _weight_of_each_row(weights: Array, scores: Inputs, y: Inputs) -> Array:
    """Reduces weights per time step or pixel to the mean of each row's nonzero weights.

    A row whose weights all equal `w` thus gets `w`, however many of its time steps are masked.
    """
    # Weights in the padding do not count. As in the loss, the lengths of the targets come first.
    shape, outputs = weights.shape[:2], padded.leaves(scores)
    sequences = [a for a in padded.leaves(y) if padded.is_padded(a) and a.shape[:2] == shape]
    if not sequences and not any(a.shape[:2] == shape for a in outputs if not padded.is_padded(a)):
        sequences = [a for a in outputs if padded.is_padded(a) and a.shape[0] == shape[0]]
    if sequences:
        lengths = functools.reduce(jnp.maximum, [sequence.lengths for sequence in sequences])
        weights = sums.apply_mask(jnp.arange(shape[1])[None] < lengths[:, None], weights)
    if weights.dtype == bool:
        return masked_rows.any_time_step(weights)
    weights, axes = sums.row_weights(weights, weights.shape), tuple(range(1, weights.ndim))
    count = sums.nonzero_mask(weights).sum(axes, dtype=weights.dtype)
    return weights.sum(axes) / jnp.maximum(count, 1)


def make_task(model: Model, loss: Loss | None, metrics: MetricsOption) -> Task:
    """Validates the user's model, loss and metrics, and fills in the defaults for None."""
    if metrics is not None:
        is_one = isinstance(metrics, str) or not isinstance(metrics, Iterable)
        metrics = tuple(map(as_name_or_metric, [metrics] if is_one else cast(Iterable, metrics)))
    if is_built_in_metric(loss):
        raise TypeError(
            "loss= needs a function with one value per row, such as squared_error or "
            "softmax_cross_entropy, but got a metric. Pass that in metrics=."
        )
    loss = None if loss is None else means.make_loss_comparable(loss)
    loss_traits = function_traits(loss or softmax_cross_entropy)
    return _make_cached_task(as_layer(model), loss, loss_traits, metrics)


@memoize
def _make_cached_task(
    model: Layer,
    given_loss: Loss | None,
    loss_traits: Traits | None,
    metrics: tuple[str | Metric, ...] | None,
) -> Task:
    body, activation = model._split_final_activation()
    default_loss = _choose_default_loss(model, activation)
    loss = given_loss or default_loss
    loss_spec = means.get_loss_input_spec(loss)
    # Applying log_softmax before a softmax does not change the result.
    is_harmless = activation == "log_softmax" and loss_spec == input_specs.CLASS_LOGITS
    takes_logits = loss_spec and loss_spec.outputs == "logits"
    if given_loss and activation and takes_logits and not is_harmless:
        raise ValueError(
            f"this loss takes logits, but the model ends in {activation}, which would be applied "
            "twice. Pass loss=None, which works from the logits, or remove the final activation."
        )
    if loss_spec == input_specs.CLASS_PROBABILITIES and activation not in (None, "softmax"):
        raise ValueError(
            f"this loss takes probabilities that sum to 1, but the model ends in {activation}. End "
            "it in softmax, or pass loss=None, which suits the final activation."
        )
    if metrics is None:
        defaults = {"classes": ("accuracy",), "binary": ("binary_accuracy",)}
        metrics = defaults.get(loss_spec.targets, ()) if loss_spec else ()
    names = ("loss", *(metric if isinstance(metric, str) else metric.name for metric in metrics))
    if len(set(names)) < len(names):
        raise ValueError(f"each metric needs its own name, other than 'loss', but got {names[1:]}.")
    return Task(
        model=body,
        final_activation=activation,
        loss=loss,
        loss_reads_scores=given_loss is None,
        named_metrics=_make_named_metrics(
            [metric for metric in metrics if isinstance(metric, str)], activation, loss_spec
        ),
        user_metrics=tuple(metric for metric in metrics if isinstance(metric, Metric)),
        names=names,
        loss_traits=loss_traits,
    )


def _choose_default_loss(model: Layer, activation: str | None) -> Loss:
    """Returns the loss for `loss=None`: the model's own if it has one, or else a cross-entropy."""
    if activation:
        return sigmoid_cross_entropy if activation == "sigmoid" else softmax_cross_entropy
    for node in structure.all_layers(model):
        # An empty path selects the model itself, and the layers inside wrappers around it.
        if not node.path and (loss := node.layer._default_loss()):
            return loss
    return softmax_cross_entropy


def _make_named_metrics(
    names: list[str], activation: str | None, loss_spec: InputSpec | None
) -> tuple[Metric, ...]:
    """Looks up built-in metrics, and raises if one does not suit the model's outputs."""
    has_logits = bool(activation) or not loss_spec or loss_spec.outputs != "probabilities"
    if activation:
        is_binary = activation == "sigmoid"
    else:
        is_binary = loss_spec is not None and loss_spec.targets == "binary"
    metrics = []
    for name in names:
        multilabel = multilabel_variant(name, logits=has_logits) if is_binary else None
        metrics.append(multilabel or metric_by_name(name, logits=has_logits))
    for metric in metrics:
        targets = get_metric_input_spec(metric).targets
        if is_binary and targets == "classes":
            raise ValueError(f"{metric.name} needs class outputs. Use binary_accuracy or macro_f1.")
        if not is_binary and targets == "binary" and (activation or loss_spec):
            raise ValueError(
                "binary_accuracy needs a final sigmoid or a binary loss. Use metrics='accuracy'."
            )
        if targets == "values" and not activation and loss_spec and loss_spec.outputs == "logits":
            raise ValueError(
                f"{metric.name} would compare logits with targets. For regression, pass a loss "
                "such as squared_error."
            )
    return tuple(metrics)
