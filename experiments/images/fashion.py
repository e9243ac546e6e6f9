"""Finds Fashion-MNIST (Xiao, Rasul and Vollgraf, 2017) for the other scripts.

Its four IDX files are looked for in the folder $FASHION_MNIST, or else where Debian's package
dataset-fashion-mnist puts them.
"""

import os
from pathlib import Path

import numpy as np

import jaxnn

FOLDER = Path(os.environ.get("FASHION_MNIST", "/usr/share/datasets/fashion-mnist"))


def load_flat(folder: Path = FOLDER) -> list[tuple[np.ndarray, np.ndarray]]:
    """The training set and the test set, with each image as a row of 784 pixels."""
    return [(x.reshape(-1, 784), y) for x, y in jaxnn.datasets.mnist(folder)]
