"""Which inputs a weight of 0 speaks of, and whether they may be replaced."""

from jaxnn._core import padded
from jaxnn._core.outlines import by_outline
from jaxnn._core.types import Inputs, Shape
from jaxnn._data.rows import Rows
from jaxnn._engine.model_traces import ModelTrace, Version, is_proven_stepwise, keeps_rows_apart
from jaxnn._engine.route import Weighing
from jaxnn._engine.task import Task
from jaxnn._losses import user_losses
from jaxnn._model.structure import places, promises


def weighing_for(task: Task | None, traced: ModelTrace, version: Version, rows: Rows) -> Weighing:
    """It is the same on every route, `plain()` included."""
    shape = () if rows.weights is None else rows.weights.shape
    if padded.is_padded(rows.y) and not padded.has_padding(rows.x):
        shape = max(shape, rows.y.shape[:2], key=len)
    axes, is_stepwise = weighed_axes(traced, shape)
    if rows.weights is None or task is None:
        return Weighing(axes)
    apart = rows.weights.ndim
    if task.has_user_loss:
        question = task, version, rows.weights.shape
        apart = _loss_axes_apart(question, traced.outputs, rows.y)
    replaces_rows = apart > 0 and keeps_rows_apart(traced, 2, derivatives=False)
    return Weighing(axes, replaces_rows, replaces_steps=is_stepwise and apart >= axes)


@by_outline
def _loss_axes_apart(fixed: tuple[Task, Version, Shape], scores: Inputs, y: Inputs) -> int:
    return user_losses.axes_kept_apart(fixed[0].loss, fixed[2], scores, y)


def weighed_axes(traced: ModelTrace, shape: Shape) -> tuple[int, bool]:
    """How many axes of the weights the inputs have too, and whether each step is computed alone.

    Weights belong to the outputs. A forecast may be as long as its history, so equal sizes prove
    nothing. The inputs have the outputs' steps only if the layers say so, if the very lengths
    travel from the one to the other, or by proof.
    """
    model, x, outputs = traced.model, traced.x, traced.outputs
    if len(shape) < 2 or promises(model).stepwise:
        return max(1, len(shape)), promises(model).stepwise
    if isinstance(x, dict):
        return 1, False
    if all(place.layer._keeps_steps() for place in places(model)):
        return len(shape), False
    if padded.is_padded(x):
        return 2 if padded.is_padded(outputs) and traced.passed_through.lengths >= 0 else 1, False
    is_stepwise = not promises(model).declared and is_proven_stepwise(traced)
    return 2 if is_stepwise else 1, is_stepwise
