"""`read_table` against `pandas.read_csv`."""

import sys
import tempfile
from functools import partial
from pathlib import Path

import numpy as np

import jaxnn
from experiments.benchmarks import common
from experiments.benchmarks.common import header, race, row


def speed() -> None:
    pandas, random = common.optional("pandas"), np.random.default_rng(0)
    header("Rows x 20", "Digits", "jaxnn s", "Time over pandas's", "Peak over the array's size")
    for rows, digits in [(250_000, 6), (1_000_000, 6), (1_000_000, 17)]:
        x, y = random.standard_normal((rows, 20)), random.integers(3, size=rows)
        with tempfile.TemporaryDirectory() as folder:
            path = Path(folder, "data.csv")
            names = ",".join([*(f"x{i}" for i in range(20)), "label"])
            np.savetxt(
                path, np.column_stack([x, y]), f"%.{digits}g", ",", header=names, comments=""
            )
            works = {"jaxnn": partial(jaxnn.read_table, path)}
            np.testing.assert_allclose(works["jaxnn"]().x, x, rtol=10.0 ** (1 - digits))
            if pandas:
                works["pandas"] = partial(pandas.read_csv, path)
                np.testing.assert_allclose(works["pandas"]().to_numpy()[:, :20], x, rtol=1e-5)
            times, peak = race(works, rounds=5), "-"
            if sys.platform == "linux":
                peak = f"{float(common.python('-m', __name__, str(path))) * 1e6 / x.nbytes:.2f}"
        slower = f"{times['jaxnn'] / times['pandas']:.2f}" if pandas else "-"
        row(f"{rows:,}", digits, f"{times['jaxnn']:.2f}", slower, peak)


if __name__ == "__main__":
    before = common.reset_peak()
    jaxnn.read_table(sys.argv[1])
    print(common.peak_megabytes() - before)
