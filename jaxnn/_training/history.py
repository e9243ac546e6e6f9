"""The metrics of a run's reports so far, on the host."""

import numpy as np

Metrics = dict[str, np.ndarray]  # The first axis of each array is that of the reports.


class History:
    def __init__(self) -> None:
        self.length, self._arrays = 0, Metrics()

    def extend(self, new: Metrics) -> None:
        end = self.length + len(new.get("loss", ()))
        for name, values in new.items():
            array = self._arrays.get(name, values[:0])
            if len(array) < end:  # Doubling keeps the time for many short chunks linear.
                array = np.concatenate(
                    [array, np.empty((2 * end, *values.shape[1:]), values.dtype)]
                )
            if end > self.length:
                array[self.length : end], self._arrays[name] = values, array
        self.length = end

    def since(self, first: int) -> Metrics:
        """A copy of the reports from number `first` on. It is empty before the first report."""
        return {name: array[first : self.length].copy() for name, array in self._arrays.items()}
