import numpy as np
import pytest

from jaxnn import datasets
from tests.support import KEY, close


def test_spiral_arms_wind_out_from_the_center():
    x, y = datasets.spiral(KEY, 5, 2, noise=0)
    radius = np.tile(np.linspace(0, 1, 5), 2)
    angle = 10 * (np.repeat([0, 1], 5) + radius)
    close(x, (radius * [np.sin(angle), np.cos(angle)]).T, atol=1e-5)
    assert y.tolist() == [0] * 5 + [1] * 5


def test_vertical_blobs_stand_side_by_side():
    blobs = np.asarray(datasets.vertical(KEY, 2000, 3)[0]).reshape(3, 2000, 2)
    close(blobs.mean(axis=1), np.array([[0, 0.5], [1 / 3, 0.5], [2 / 3, 0.5]]), atol=0.01)
    close(blobs.std(axis=1), 0.1, atol=0.01)


def test_sine_covers_one_period():
    close(datasets.sine(KEY, 4), (np.c_[[0, 0.25, 0.5, 0.75]], np.c_[[0, 1, 0, -1]]), atol=1e-6)


def test_a_seed_is_no_key():
    with pytest.raises(TypeError, match=r"jax\.random\.key\(0\)"):
        datasets.spiral(0)
