"""Makes the manual's pictures, by running the examples of the pages that show them.

    python experiments/pictures.py [PAGE ...] [--out FOLDER]

Each page's Python blocks run in a temporary folder, and every PNG that they save is copied to
docs/pictures. The page mnist.md needs Fashion-MNIST's four IDX files. They are looked for in the
folder $FASHION_MNIST, or else where Debian's package dataset-fashion-mnist puts them.
"""

import argparse
import contextlib
import os
import re
import tempfile
from pathlib import Path

import matplotlib
from PIL import Image

DOCS = Path(__file__).resolve().parents[1] / "docs"
FASHION_MNIST = Path(os.environ.get("FASHION_MNIST", "/usr/share/datasets/fashion-mnist")).resolve()


def make_pictures(page: Path, out: Path) -> None:
    """Runs the page's examples as one script, and copies the PNGs that they save to `out`."""
    blocks = re.findall(r"(?ms)^```python\n(.*?)^```", page.read_text("utf-8"))
    with tempfile.TemporaryDirectory() as folder, contextlib.chdir(folder):
        if page.name == "mnist.md":
            Path("fashion-mnist").symlink_to(FASHION_MNIST)
        exec(compile("\n".join(blocks), f"<examples of {page.name}>", "exec"), {})
        for picture in sorted(Path().glob("*.png")):
            with Image.open(picture) as image:
                # A palette of 256 colors is enough for a plot, and makes the file much smaller.
                image.convert("RGB").quantize().save(out / picture.name, optimize=True)
            print(f"wrote {out / picture.name}")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("pages", nargs="*", default=["tutorial.md", "mnist.md"], metavar="PAGE")
    parser.add_argument("--out", type=Path, default=DOCS / "pictures", metavar="FOLDER")
    options = parser.parse_args()

    matplotlib.use("agg")  # Opens no windows.
    options.out.mkdir(parents=True, exist_ok=True)
    for name in options.pages:
        make_pictures(DOCS / name, options.out.resolve())
