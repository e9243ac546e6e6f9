"""What to measure: a model with the loss and metrics that fit how it ends."""

import dataclasses
import functools
from collections.abc import Collection, Iterable

import jax
import jax.numpy as jnp
import numpy as np

from jaxnn._core import input_specs, masked_rows, padded, sums
from jaxnn._core.caching import memoize
from jaxnn._core.types import AnyArray, Array, Inputs, Loss, MetricValues, PyTree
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
from jaxnn.metrics._names import Metric, input_spec_of, metric_by_name, multilabel_variant

MetricsOption = Iterable[str | Metric] | str | Metric | None
MetricSums = dict[str, PyTree]  # Each metric's statistics, and under "loss" each term's sums.


@dataclasses.dataclass(frozen=True)
class Task:
    """A model with its loss and metrics. Equal tasks share compiled code."""

    body: Layer  # The model without its final activation. Its outputs are the scores.
    final_activation: str | None
    loss: Loss
    loss_reads_scores: bool  # As opposed to the outputs after the final activation.
    named_metrics: tuple[Metric, ...]
    user_metrics: tuple[Metric, ...]
    names: tuple[str, ...]
    loss_traits: Traits | None

    def __hash__(self) -> int:
        return hash((self.body, self.loss, self.names))

    @functools.cached_property
    def has_user_loss(self) -> bool:
        return means.input_spec_of(self.loss) is None

    @property
    def takes_ragged_rows(self) -> bool:
        """Whether the arrays may differ in length, as the nodes and the edges of a graph do."""
        return structure.model_traits(self.body).mixes_rows

    @property
    def loss_is_rowwise(self) -> bool:
        """Whether the loss says so. Any other may compare rows, and gets no padding rows."""
        return self.loss_traits is not None and self.loss_traits.rowwise is True

    @functools.cached_property
    def _has_user_code(self) -> bool:
        has_array_options = type(self.loss) is functools.partial  # Others are compared by value.
        is_users = self.has_user_loss or has_array_options or bool(self.user_metrics)
        return is_users or self.body._has_user_code

    @functools.cached_property
    def kinds(self) -> tuple[input_specs.InputSpec, ...]:
        """What the built-in loss and metrics take."""
        every = [means.input_spec_of(self.loss), *(input_spec_of(m) for m in self.named_metrics)]
        return tuple(dict.fromkeys(filter(None, every)))

    def _loss_inputs(self, scores: Inputs) -> Inputs:
        return (
            scores
            if self.loss_reads_scores
            else apply_final_activation(self.final_activation, scores)
        )

    def loss_sums(
        self, scores: Inputs, y: Inputs, weights: AnyArray, by_term: dict[str, Array] | None = None
    ) -> dict[str, LossSums]:
        """`by_term` has the weights of the terms that have their own."""
        arguments = self.loss, self._loss_inputs(scores), y, weights
        terms = means.sums_by_term(*arguments, by_term) if by_term else means.loss_sums(*arguments)
        if taken := [name for name in terms if name in self.names[1:] or name.startswith("val_")]:
            raise ValueError(f"the loss's term {taken[0]!r} has a metric's name. Rename it.")
        return terms

    def factors(self, scores: Inputs, y: Inputs, weighed: Collection[str]) -> dict[str, float]:
        """The terms that make up the objective, if the `weighed` ones have their own weights."""
        return term_factors.factors(
            self.loss, jax.eval_shape(self._loss_inputs, scores), y, weighed
        )

    def loss_terms(self, scores: Inputs, y: Inputs) -> dict[str, Inputs]:
        """What the loss gives, unweighted. A term with a value for each step is a `Padded`."""
        return means.unweighted_terms(self.loss, self._loss_inputs(scores), y)

    def metric_sums(
        self, scores: Inputs, y: Inputs, weights: AnyArray, by_term: dict[str, Array] | None = None
    ) -> MetricSums:
        """All that is summed over the rows."""
        totals: MetricSums = {"loss": self.loss_sums(scores, y, weights, by_term)}
        outputs = apply_final_activation(self.final_activation, scores)
        for metric in self.named_metrics:
            read = outputs if input_spec_of(metric) == input_specs.REGRESSION else scores
            totals[metric.name] = metric.statistics(
                *input_specs.padding_to_weights(read, y, weights)
            )
        if self.user_metrics:
            totals |= self._user_statistics(scores, y, weights, totals["loss"]["loss"].weight.dtype)
        return totals

    def _user_statistics(
        self, scores: Inputs, y: Inputs, weights: Array | None, dtype: np.dtype
    ) -> MetricSums:
        terms = self.loss_terms(scores, y)
        term, outputs = (
            terms["loss" if "loss" in terms else min(terms)],
            apply_final_activation(self.final_activation, scores),
        )
        floats = sums.row_weights(means.term_weights(term, weights), term.shape).astype(dtype)
        each = padded.Padded(floats, term.lengths) if padded.is_padded(term) else floats
        return {m.name: user_metrics.statistics(m, outputs, y, each) for m in self.user_metrics}

    def metrics(self, totals: MetricSums) -> MetricValues:
        terms = {name: means.mean_of(name, term) for name, term in totals["loss"].items()}
        metrics = self.named_metrics + self.user_metrics
        return terms | {metric.name: metric.finalize(totals[metric.name]) for metric in metrics}

    def in_order(self, names: Iterable[str]) -> list[str]:
        """The loss, its other terms, and then the metrics as they were asked for."""
        return ["loss", *(name for name in names if name not in self.names), *self.names[1:]]


def side_output_sums(added: Extras | None, weights: Array | None, rows: int) -> dict[str, LossSums]:
    """A model's side outputs as sums, which add up over tiles and batches as those of a loss do.

    A loss for each row has the row's weight. Anything else counts once for each unmasked row.
    """
    if not added:
        return {}
    if weights is not None and weights.ndim > 1:  # Weights of time steps only mask rows here.
        weights = masked_rows.any_time_step(sums.nonzero_mask(weights))
    count = rows if weights is None else sums.nonzero_mask(weights).sum()

    def of_the_batch(value: Array) -> LossSums:
        counts = jnp.full(value.shape, count, value.dtype)
        return LossSums(jnp.stack([sums.apply_weights(value, counts), counts, counts], axis=-1))

    losses = {
        name: means.sums_of_term(value, weights) if value.ndim else of_the_batch(value)
        for name, value in added.losses.items()
    }
    return losses | {name: of_the_batch(value) for name, value in added.logs.items()}


def make_task(model: Model, loss: Loss | None, metrics: MetricsOption) -> Task:
    if metrics is not None:
        metrics = (metrics,) if isinstance(metrics, str | Metric) else tuple(metrics)
        if not all(isinstance(metric, str | Metric) for metric in metrics):
            raise TypeError(f"metrics must hold names or jaxnn.Metric objects, but got {metrics}.")
    loss = None if loss is None else means.comparable_loss(loss)
    traits = function_traits(loss or softmax_cross_entropy)
    return _task(as_layer(model), loss, traits, metrics)


@memoize
def _task(
    model: Layer, loss: Loss | None, traits: Traits | None, metrics: tuple[str | Metric, ...] | None
) -> Task:
    body, ending = model._split_final_activation()
    outermost = (place.layer for place in structure.all_layers(model) if not place.path)
    own = None if ending else next(filter(None, (each._default_loss() for each in outermost)), None)
    chosen = (
        loss or own or (sigmoid_cross_entropy if ending == "sigmoid" else softmax_cross_entropy)
    )
    kind = means.input_spec_of(chosen)
    harmless = ending == "log_softmax" and kind == input_specs.CLASS_LOGITS
    if loss and kind and ending and kind.outputs == "logits" and not harmless:
        raise ValueError(
            f"this loss takes logits, but the model ends in {ending}, which would be applied "
            "twice. Leave loss=None, which works from the logits, or remove the final activation."
        )
    if metrics is None:
        defaults = {"classes": ("accuracy",), "binary": ("binary_accuracy",)}
        metrics = defaults.get(kind.targets, ()) if kind else ()
    names = ("loss", *(metric if isinstance(metric, str) else metric.name for metric in metrics))
    if len(set(names)) < len(names):
        raise ValueError(f"each metric needs its own name, other than 'loss', but got {names[1:]}.")
    logits = bool(ending) or not kind or kind.outputs != "probabilities"
    binary = ending == "sigmoid" or (not ending and kind is not None and kind.targets == "binary")
    built_in = tuple(
        (multilabel_variant(name, logits=logits) if binary else None)
        or metric_by_name(name, logits=logits)
        for name in metrics
        if isinstance(name, str)
    )
    for metric in built_in:
        takes = input_spec_of(metric).targets
        if binary and takes == "classes":
            raise ValueError(f"{metric.name} needs class outputs. Use binary_accuracy or macro_f1.")
        if not binary and takes == "binary" and (ending or kind):
            raise ValueError(
                "binary_accuracy needs a final sigmoid or a binary loss. Use accuracy."
            )
        if takes == "values" and not ending and kind and kind.outputs == "logits":
            raise ValueError(
                f"{metric.name} would compare logits with targets. For regression, pass a loss "
                "such as squared_error."
            )
    of_user = tuple(metric for metric in metrics if isinstance(metric, Metric))
    return Task(body, ending, chosen, loss is None, built_in, of_user, names, traits)
