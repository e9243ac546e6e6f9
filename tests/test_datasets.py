import gzip
import struct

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


def idx(*shape):
    """An IDX file of the bytes 0, 51, 102, ..., 255, repeated to fill this shape."""
    values = np.resize(np.arange(0, 256, 51, dtype=np.uint8), shape)
    return struct.pack(f">I{len(shape)}I", 0x800 + len(shape), *shape) + values.tobytes()


MNIST_FILES = {
    "train-images-idx3-ubyte": idx(3, 28, 28),
    "train-labels-idx1-ubyte": idx(3),
    "t10k-images-idx3-ubyte": idx(2, 28, 28),
    "t10k-labels-idx1-ubyte": idx(2),
}


@pytest.mark.parametrize("mark", ["-idx", ".idx"])
@pytest.mark.parametrize("ending", ["", ".gz"])
@pytest.mark.parametrize("encode", [bytes, gzip.compress])
def test_mnist_reads_the_files_under_each_of_their_names(tmp_path, mark, ending, encode):
    for name, data in MNIST_FILES.items():
        (tmp_path / (name.replace("-idx", mark) + ending)).write_bytes(encode(data))
        if mark == ".idx":  # Some archives have folders with the other names.
            (tmp_path / name).mkdir()
    (x, y), (x_test, y_test) = datasets.mnist(str(tmp_path))
    assert (x.shape, x_test.shape) == ((3, 28, 28, 1), (2, 28, 28, 1))
    assert (x.dtype, y.dtype) == (np.float32, np.int32)
    close(x[0, :2, :3, 0], [[0, 0.2, 0.4], [0.8, 1, 0]])
    assert (y.tolist(), y_test.tolist()) == ([0, 51, 102], [0, 51])


@pytest.mark.parametrize(
    ("name", "data", "message"),
    [
        ("t10k-labels-idx1-ubyte", None, "no file .*t10k-labels-idx1-ubyte"),
        ("train-images-idx3-ubyte", idx(3, 28, 28)[:-1], "train-images.* is truncated"),
        ("train-images-idx3-ubyte", idx(3, 28, 28)[:6], "truncated"),
        ("train-images-idx3-ubyte", b"", "truncated"),
        ("train-labels-idx1-ubyte", gzip.compress(idx(3))[:-4], "truncated"),
        ("train-labels-idx1-ubyte", idx(3) + b"\0", "damaged"),
        ("train-images-idx3-ubyte", idx(3), "not an IDX file of images.*swapped"),
        ("train-labels-idx1-ubyte", b"<html>Not found</html>", "not an IDX file of labels"),
        ("train-labels-idx1-ubyte", idx(2), "3 train images, but 2 train labels.*swapped"),
    ],
    ids=range(9),
)
def test_mnist_names_a_file_that_is_missing_damaged_or_swapped(tmp_path, name, data, message):
    for file, contents in (MNIST_FILES | {name: data}).items():
        if contents is not None:
            (tmp_path / file).write_bytes(contents)
    with pytest.raises(FileNotFoundError if data is None else ValueError, match=message):
        datasets.mnist(tmp_path)
