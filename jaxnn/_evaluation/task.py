"""What to measure: a model with the loss and metrics that fit how it ends."""

import dataclasses
import functools
from collections.abc import Iterable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxnn import _checks, _means, _rows, _sums, _tuning, _values
from jaxnn._activations import ACTIVATIONS
from jaxnn._arrays import common_float, is_readable
from jaxnn._evaluation.data import Rows, structs
from jaxnn._losses import sigmoid_cross_entropy, softmax_cross_entropy
from jaxnn._metrics import definitions
from jaxnn._metrics.definitions import Metric
from jaxnn._models import running
from jaxnn._models.base import Context, Layer, checked_state
from jaxnn._types import Array, Loss, Params, PyTree, State

Metrics = Iterable[str | Metric] | str | Metric | None


@dataclasses.dataclass(frozen=True)
class Task:
    """Equal tasks share compiled code."""

    body: Layer  # The model without `head`. Its outputs are the scores.
    head: str | None
    loss: Loss
    loss_reads_scores: bool  # As opposed to the outputs after the head.
    named_metrics: tuple[Metric, ...]
    own_metrics: tuple[Metric, ...]
    names: tuple[str, ...]

    def __hash__(self) -> int:
        return hash((self.body, self.names))

    def outputs(self, scores: Array) -> Array:
        return ACTIVATIONS[self.head](scores.astype(common_float(scores))) if self.head else scores

    def loss_parts(self, scores: Array, y: Array, weights: Array | None) -> Array:
        outputs = self.outputs(scores)
        return _means.loss_parts(
            self.loss, scores if self.loss_reads_scores else outputs, y, weights
        )

    def statistics(self, scores: Array, y: Array, weights: Array | None) -> dict[str, PyTree]:
        """All that is summed over the rows."""
        totals = {"loss": self.loss_parts(scores, y, weights)}
        totals |= {m.name: m.statistics(scores, y, weights) for m in self.named_metrics}
        if self.own_metrics:
            outputs = self.outputs(scores)
            floats = _sums.row_weights(weights, jax.eval_shape(self.loss, outputs, y).shape)
            if weights is not None:
                y = _rows.replace_dead(y, _sums.is_live(weights))
            floats = floats.astype(totals["loss"].dtype)
            for metric in self.own_metrics:
                terms = jax.tree.map(_summable, metric.statistics(outputs, y, floats))
                totals[metric.name] = _zero_unless(totals["loss"][1] != 0, terms)
        return totals

    def figures(self, totals: dict[str, PyTree]) -> dict[str, Array]:
        figures = {
            m.name: m.finalize(totals[m.name]) for m in self.named_metrics + self.own_metrics
        }
        return {"loss": _means.mean_of(totals["loss"]), **figures}

    def refuse_bad_labels(self, params: Params, state: State, rows: Rows) -> None:
        """Raises for the first bad weight or label that can be read, naming its row."""
        outputs = output_struct(self.body, params, state, rows.x)
        kinds = [
            _means.kind_of(self.loss),
            *(definitions.named_kind(m.name) for m in self.named_metrics),
        ]
        if rows.weights is not None:
            _values.refuse("weights", rows.weights, _values.WEIGHT)
        for kind in dict.fromkeys(kind for kind in kinds if kind):
            shape = kind.rows(outputs.shape, rows.y.shape)
            if rows.weights is not None:
                _checks.prefix("weights", rows.weights.shape, shape)
            kind.refuse_targets(outputs.shape, rows.y, rows.weights)

    def try_own_loss(self, params: Params, state: State, rows: Rows) -> None:
        """Shows the labels to the user's loss, so that a built-in one inside it can refuse them."""
        if _means.kind_of(self.loss) or not all(map(is_readable, rows)):
            return
        outputs = output_struct(self.body, params, state, rows.x)
        step = max(1, _tuning.PIECE_ELEMENTS * len(rows.y) // max(1, outputs.size))
        for start in range(0, len(rows.y), step):
            _, y, weights = rows._replace(x=None).map(
                lambda a, i=start: np.asarray(a[i : i + step])
            )
            filler = np.full((len(y), *outputs.shape[1:]), 0.5, outputs.dtype)
            try:
                _means.mean_loss(self.loss, filler, y, weights=weights)
            except ValueError as error:
                raise ValueError(f"counting from row {start}: {error}") from error


def _summable(leaf: Any) -> Array:
    leaf = jnp.asarray(leaf)
    if leaf.dtype.itemsize >= 4:
        return leaf
    return leaf.astype(jnp.float32 if jnp.issubdtype(leaf.dtype, jnp.floating) else jnp.int32)


def _zero_unless(keep: Array, tree: PyTree) -> PyTree:
    return jax.tree.map(lambda leaf: jnp.where(keep, leaf, 0), tree)


@jax.jit
def _plain_outputs(model: Layer, params: Params, state: State, x: Array) -> Array:
    outputs = model.forward(params, checked_state(model, params, state), x, Context())[0]
    if not isinstance(outputs, jax.Array) or outputs.shape[:1] != x.shape[:1]:
        raise ValueError(
            f"the model must return one array with a row for each row of x {x.shape}, but gave "
            f"{jax.tree.map(np.shape, outputs)}."
        )
    return outputs


def output_struct(model: Layer, params: Params, state: State, x: Any) -> jax.ShapeDtypeStruct:
    """The shape of the model's outputs. It raises if the params, state or inputs do not fit."""
    return _plain_outputs.eval_shape(model, *structs((params, state, x)))


def make_task(model: running.Model, loss: Loss | None, metrics: Metrics) -> Task:
    if metrics is not None:
        metrics = (metrics,) if isinstance(metrics, str | Metric) else tuple(metrics)
        if not all(isinstance(metric, str | Metric) for metric in metrics):
            raise TypeError(f"metrics must hold names or jaxnn.Metric objects, but got {metrics}.")
    loss = None if loss is None else _means.by_value(loss)
    return _task(running.as_layer(model), loss, metrics)


@functools.lru_cache(maxsize=128)
def _task(model: Layer, loss: Loss | None, metrics: tuple[str | Metric, ...] | None) -> Task:
    body, head = running.split_head(model)
    chosen = loss or (sigmoid_cross_entropy if head == "sigmoid" else softmax_cross_entropy)
    kind = _means.kind_of(chosen)
    harmless = head == "log_softmax" and kind == _values.CLASS_LOGITS
    if loss and kind and head and kind.outputs == "logits" and not harmless:
        raise ValueError(
            f"this loss takes logits, but the model ends in {head}, which would be applied twice. "
            "Leave loss=None, which works from the logits, or remove the final activation."
        )
    if metrics is None:
        defaults = {"classes": ("accuracy",), "binary": ("binary_accuracy",)}
        metrics = defaults.get(kind.targets, ()) if kind else ()
    names = ("loss", *(metric if isinstance(metric, str) else metric.name for metric in metrics))
    if len(set(names)) < len(names):
        raise ValueError(f"each metric needs its own name, other than 'loss', but got {names[1:]}.")
    logits = bool(head) or not kind or kind.outputs != "probabilities"
    named = tuple(definitions.named(m, logits=logits) for m in metrics if isinstance(m, str))
    binary = head == "sigmoid" or (not head and kind is not None and kind.targets == "binary")
    for metric in named:
        if binary and metric.name != "binary_accuracy":
            raise ValueError(
                f"{metric.name} needs class outputs. For a sigmoid, use binary_accuracy."
            )
        if not binary and metric.name == "binary_accuracy" and (head or kind):
            raise ValueError(
                "binary_accuracy needs a final sigmoid or a binary loss. Use accuracy."
            )
    own = tuple(metric for metric in metrics if isinstance(metric, Metric))
    return Task(body, head, chosen, loss is None, named, own, names)
