"""Tests the text and HTML forms of models, training results, plans and padded sequences."""

import dataclasses

import numpy as np
import pytest

import jaxnn
from tests.support import KEY, problem

NEEDS_ESCAPING = "<img src=x>\x1b"


def test_a_model_prints_as_a_tree():
    block = jaxnn.Residual(
        jaxnn.Sequential({"up": jaxnn.Dense(2, 2), NEEDS_ESCAPING: jaxnn.Dropout(0.5)})
    )
    assert str(jaxnn.Repeat(block, 3)).splitlines() == [
        "Repeat(times=3)",
        "  Residual",
        "    Sequential",
        "      up: Dense(2, 2)",
        "      <img src=x>\\x1b: Dropout(0.5)",
    ]
    assert "&lt;img" in block._repr_html_() and "<img" not in block._repr_html_()


@pytest.mark.slow
def test_a_fit_result_shows_its_last_and_best_metrics():
    model, params, x, y = problem()
    options = {"validation": (x, (y + 1) % 4), "track": lambda *_: {NEEDS_ESCAPING: 1.0}}
    run = jaxnn.fit(model, params, x, y, key=KEY, epochs=3, **options)
    line = next(line for line in str(run).splitlines() if line.startswith("val_loss"))
    assert line.split()[1:] == [f"{run.history['val_loss'][i]:.4g}" for i in (2, run.best_epoch)]
    assert "&lt;img" in run._repr_html_() and "<img" not in run._repr_html_()
    assert run.plan.choices["tiles"][0] in run.plan._repr_html_()
    rising = dataclasses.replace(run, history={"loss": np.array([2.0, 1.0, 3.0])}, best_epoch=2)
    assert str(rising).split()[-3:] == ["loss", "3", "1"]
    assert "[7, 8]" in jaxnn.pad([[1, 2, 3], [7, 8]])._repr_html_()


def test_the_summary_has_shapes_and_flops():
    model = jaxnn.Sequential(
        [jaxnn.Repeat(jaxnn.Ensemble(jaxnn.Dense(3, 3), 2), 5), jaxnn.GlobalPool("mean")]
    )
    lines = jaxnn.summary(model, jaxnn.pad([np.ones((4, 3)), np.ones((1, 3))])).splitlines()
    flops = 5 * 2 * 2 * (2 * 4 * 3 * 3)
    assert [line.split()[-1] for line in lines[1:]] == [f"{flops:,}"] * 3 + ["0", f"{flops:,}"]
    assert "(2, 4, 3)" in lines[3] and "(2, 3)" in lines[4]
