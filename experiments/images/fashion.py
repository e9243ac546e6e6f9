"""Reads Fashion-MNIST (Xiao, Rasul and Vollgraf, 2017) for the other scripts.

Its four gzipped IDX files are looked for in the folder $FASHION_MNIST, or else where Debian's
package dataset-fashion-mnist puts them.
"""

import gzip
import os
import sys
from pathlib import Path

import numpy as np

FOLDER = Path(os.environ.get("FASHION_MNIST", "/usr/share/datasets/fashion-mnist"))


def load(part: str, folder: Path = FOLDER) -> tuple[np.ndarray, np.ndarray]:
    """Rows of 784 pixels from 0 to 1, and their labels. `part` is "train" or "t10k"."""

    def read(name: str, header_bytes: int) -> np.ndarray:
        path = folder / f"{part}-{name}-ubyte.gz"
        if not path.is_file():
            sys.exit(f"{path} is missing. Install dataset-fashion-mnist, or set FASHION_MNIST.")
        return np.frombuffer(gzip.decompress(path.read_bytes()), np.uint8, offset=header_bytes)

    return read("images-idx3", 16).reshape(-1, 784) / np.float32(255), read("labels-idx1", 8)
