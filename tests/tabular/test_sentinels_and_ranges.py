"""Sentinel values such as -999 that stand for missing, and rows outside the training range."""

import numpy as np
import pandas as pd
import pytest

import jaxnn
from jaxnn import tabular
from jaxnn.sklearn import Regressor
from tests.support import KEY

RNG = np.random.default_rng(0)
AMOUNTS, NOISE = RNG.lognormal(4, 0.7, 120).round(1), RNG.normal(size=120)
EVERY_NINTH = np.arange(120) % 9 == 0


def inspect(column, **options):
    frame = pd.DataFrame({"a": column, "y": NOISE})
    return tabular.inspect(jaxnn.read_table(frame, target="number", **options))


@pytest.mark.parametrize("sentinel", [-200, -888, -999.9, 9999])
@pytest.mark.parametrize("values", [AMOUNTS, AMOUNTS / 9 - 8], ids=["positive", "signed"])
def test_a_sentinel_raises_until_the_missing_option_is_set(values, sentinel):
    with pytest.raises(ValueError, match=f"'a' has the value {sentinel} in 14 .*option missing"):
        inspect(column := np.where(EVERY_NINTH, sentinel, values))
    assert inspect(column, missing={"a": [sentinel]})[0]["missing"] == 14
    assert inspect(column, missing={"a": ["NA"]})[0]["missing"] == 0


@pytest.mark.parametrize(
    "column",
    [
        np.where(EVERY_NINTH, 0, AMOUNTS + 900),
        AMOUNTS.clip(max=99),
        np.append(AMOUNTS[1:], 50_000),
        np.resize([1, 10, 20, 100, 500, 1000, 5000, 10_000], 120),
        np.arange(120) % 9 - 1,
    ],
    ids=["zeros", "a cap", "one large amount", "sizes", "a scale from -1"],
)
def test_ordinary_extreme_values_are_not_sentinels(column):
    assert inspect(column)[0]["missing"] == 0


def test_an_estimator_rejects_a_sentinel_in_the_label():
    with pytest.raises(ValueError, match=r"the label.*-999.*replace it with NaN"):
        Regressor().fit(NOISE[:, None], np.where(EVERY_NINTH, -999, AMOUNTS))


@pytest.mark.slow
def test_rows_outside_the_training_range_get_wider_intervals_or_raise():
    x, shop = RNG.uniform(0, 10, 120), np.resize(["u", "v"], 120)
    frame = pd.DataFrame({"x": x, "shop": shop, "y": 2 * x + NOISE})
    saved = tabular.train(jaxnn.read_table(frame, target="number"), key=KEY, hidden=[])

    def bounds(x, shop="u"):
        new = pd.DataFrame({"x": [x], "shop": [shop]})
        return tabular.interval(saved, jaxnn.read_table(new, schema=saved.schema))[0]

    assert np.ptp(bounds(5)) < 5 and bounds(14)[0] < 28 < bounds(14)[1] < 50
    with pytest.warns(UserWarning, match="unseen"):
        assert bounds(55)[1] == bounds(5, "new")[1] == np.inf
    for sentinel in (-200, -999, 9999):
        with pytest.raises(ValueError, match=f"row 1 has {sentinel} in the column 'x'"):
            bounds(sentinel)
