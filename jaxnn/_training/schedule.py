"""Decides when training reports, validates, writes a checkpoint and returns control to the host.

A report is one item of the training history, with the metrics since the previous report. With
`epochs=` a report follows each epoch, and with `steps=` one follows every `report_every` steps.
"""

from jax.sharding import Mesh

from jaxnn._backend import devices
from jaxnn._core.types import AnyArray
from jaxnn._training.options import Options


class Schedule:
    """The timing of a run's reports, which are numbered from 0. Only the host uses it.

    Attributes:
        num_reports: The number of reports if training does not stop early.
        num_regular_reports: `num_reports` without the irregular last report that occurs if the
            option `steps` is not a multiple of `validate_every`. That report validates anyway.
        has_callbacks: Whether any process has an `on_report` or `on_epoch` callback.
        measures_speed: Whether `on_report` receives the time that the steps took.
    """

    def __init__(self, options: Options, mesh: Mesh | None) -> None:
        self._options, self.num_reports = options, options.num_reports
        ends_off_schedule = (options.steps or 0) % (options.validate_every or 1) > 0
        self.num_regular_reports = self.num_reports - 1 if ends_off_schedule else self.num_reports
        self.has_callbacks = any(
            devices.gather_from_processes(bool(options.on_report or options.on_epoch), mesh)
        )
        self.measures_speed = any(
            devices.gather_from_processes(bool(options.steps and options.on_report), mesh)
        )
        self._reports_per_checkpoint = (options.checkpoint_every or 0) // (
            options.report_every or 1
        )

    def reports_due(self, epochs: AnyArray, steps: AnyArray) -> AnyArray:
        """Returns how many reports are due after this many epochs and steps, elementwise."""
        total, every = self._options.steps, self._options.report_every
        if total is None:
            return epochs
        assert every is not None
        return steps // every + (steps >= total) * (self.num_reports - steps // every)

    def is_validated(self, report: AnyArray) -> AnyArray:
        """Returns whether the report with this index includes validation, elementwise."""
        is_due = (report + 1) % self._options.reports_per_validation == 0
        return is_due | (report + 1 == self.num_reports)

    def is_checkpoint_due(self, reports_done: int) -> bool:
        every = self._reports_per_checkpoint
        return bool(every) and reports_done % every == 0

    def next_return_to_host(self, reports_done: int) -> int:
        """Returns the report count at which the compiled loop must next pause or finish."""
        # Callbacks and checkpoints run on the host, so the loop pauses for them.
        every = 1 if self.has_callbacks else self._reports_per_checkpoint or self.num_reports
        return min(self.num_reports, (reports_done // every + 1) * every)
