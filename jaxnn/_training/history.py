"""Stores the history of a training run on the host.

A report is one record of all the metrics, which is usually made at the end of each epoch.
"""

import numpy as np

Metrics = dict[str, np.ndarray]  # Each array has shape `(reports, ...)`.


class History:
    """A growable table of metrics, with one value per report.

    Attributes:
        length: The number of reports so far.
    """

    def __init__(self) -> None:
        self.length, self._arrays = 0, Metrics()

    def extend(self, new: Metrics) -> None:
        """Appends any number of reports."""
        end = self.length + len(new.get("loss", ()))  # Every report has a loss.
        for name, values in new.items():
            array = self._arrays.get(name, values[:0])
            # Doubling the capacity keeps the total time of many small appends linear.
            if len(array) < end:
                array = np.concatenate(
                    [array, np.empty((2 * end, *values.shape[1:]), values.dtype)]
                )
            if end > self.length:
                array[self.length : end], self._arrays[name] = values, array
        self.length = end

    def since(self, first: int) -> Metrics:
        """Returns a copy of the reports from index `first` on, or {} before the first report."""
        return {name: array[first : self.length].copy() for name, array in self._arrays.items()}
