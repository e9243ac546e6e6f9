"""When a run reports, validates, and returns to the host. Only the host knows of this.

`epochs=` and `steps=` differ only here: in whether reports fall after epochs or after steps.
"""

import numpy as np
from jax.sharding import Mesh

from jaxnn._backend import devices
from jaxnn._core.types import AnyArray
from jaxnn._training.options import Options


class Schedule:
    """Reports are numbered from 0.

    Attributes:
        reports: How many there are if the run goes to its end.
        regular_reports: Those that a longer run would have too. A run by steps always ends with a
            validated report, which may be irregular.
        has_hooks: Whether `on_report` or `on_epoch` is given in any process.
        times_steps: Whether `on_report` gets the seconds that the steps took.
    """

    def __init__(self, options: Options, mesh: Mesh | None) -> None:
        self._options, self.reports = options, options.reports
        is_irregular = (options.steps or 0) % (options.validate_every or 1) > 0
        self.regular_reports = self.reports - is_irregular
        self.has_hooks = any(
            devices.gather_from_processes(bool(options.on_report or options.on_epoch), mesh)
        )
        self.times_steps = any(
            devices.gather_from_processes(bool(options.steps and options.on_report), mesh)
        )
        self._per_checkpoint = (options.checkpoint_every or 0) // (options.report_every or 1)

    def reports_due(self, epochs: AnyArray, steps: AnyArray) -> AnyArray:
        """How many reports a run has made once it has completed so many epochs and steps."""
        total, every = self._options.steps, self._options.report_every
        if total is None:
            return epochs
        return np.where(steps >= total, self.reports, steps // every)

    def is_validated(self, report: AnyArray) -> AnyArray:
        is_due = (report + 1) % self._options.reports_per_validation == 0
        return is_due | (report + 1 == self.reports)

    def is_checkpoint_due(self, reports: int) -> bool:
        return bool(self._per_checkpoint) and reports % self._per_checkpoint == 0

    def next_return_to_host(self, reports: int) -> int:
        """After so many reports, the next count at which a hook or a checkpoint is due."""
        every = 1 if self.has_hooks else self._per_checkpoint or self.reports
        return min(self.reports, (reports // every + 1) * every)
