import itertools
from types import SimpleNamespace

import numpy as np
import pytest

import jaxnn
from jaxnn import plot
from tests.support import KEY, close, problem

figure = pytest.importorskip("matplotlib.figure")


@pytest.fixture
def ax():
    return figure.Figure().subplots()


def test_the_boundary_follows_the_model_and_names_stay_text(ax):
    params, x = {"weight": np.eye(2), "bias": np.zeros(2)}, [[1.0, -1.0], [-1.0, 1.0]]
    names = ["_first", "$\\no$"]
    assert plot.decision_boundary(jaxnn.Dense(2, 2), params, x, [0, 1], classes=names, ax=ax) is ax
    image = ax.images[0]
    assert image.origin == "lower"
    close(np.array(image.get_extent()), np.array([-1.16, 1.16, -1.16, 1.16]))
    assert (image.get_array()[0, -1], image.get_array()[-1, 0]) == (0, 1)
    assert ax.get_legend().get_texts()[0].get_text() == "_first"
    ax.figure.draw_without_rendering()  # Bad maths would raise here.


def test_a_slow_search_for_the_legends_place_gives_no_warning(ax, monkeypatch):
    model, params, x, y = problem()
    plot.training_curves(jaxnn.fit(model, params, x, y, key=KEY, epochs=2), ax=ax)
    clock = SimpleNamespace(perf_counter=itertools.count(step=10).__next__)
    monkeypatch.setattr("matplotlib.legend.time", clock)
    ax.figure.draw_without_rendering()
    assert [text.get_text() for text in ax.get_legend().get_texts()] == ["loss"]


@pytest.mark.slow
def test_curves_show_a_run_and_a_sweeps_means_with_bands(ax):
    model, params, x, y = problem()
    run = jaxnn.fit(model, params, x, y, key=KEY, epochs=3, validation=(x, y))
    close(plot.training_curves(run, ax=ax).lines[1].get_ydata(), run.history["val_loss"])
    ax.clear()
    runs = jaxnn.sweep(model, x, y, key=KEY, epochs=3, repeats=2, grid={"learning_rate": [0.1, 1]})
    plot.training_curves(runs, ax=ax)
    close(ax.lines[1].get_ydata(), runs.history["loss"][2:].mean(axis=0))
    assert len(ax.collections) == 2


def test_the_confusion_matrix_has_true_classes_as_rows(ax):
    plot.confusion_matrix([[5, 1], [2, 7]], classes=["a", "b"], ax=ax)
    assert {text.get_position(): text.get_text() for text in ax.texts}[1, 0] == "1"
    with pytest.raises(ValueError, match="negative"):
        plot.confusion_matrix(-np.ones((2, 2)), ax=ax)


def test_reliability_has_a_point_for_each_filled_bin(ax):
    plot.reliability_diagram([[0.6, 0.4], [0.3, 0.7], [0.9, 0.1]], [0, 0, 0], bins=4, ax=ax)
    close(ax.lines[1].get_xydata(), np.array([[0.65, 0.5], [0.9, 1]]))
