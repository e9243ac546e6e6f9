"""A small U-Net (Ronneberger et al., 2015) finds discs in noisy images of 21 by 27 pixels."""

import argparse

import jax
import jax.numpy as jnp
import numpy as np
import optax

import jaxnn

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--epochs", type=int, default=6)
args = parser.parse_args()

random, key, SIZE = np.random.default_rng(0), jax.random.key(0), (21, 27)


def convolve(inputs, outputs, **options):
    return jaxnn.Sequential(
        [jaxnn.Conv(inputs, outputs, (3, 3), **options), jaxnn.Activation("relu")]
    )


class Level(jaxnn.Composite):
    """Halves the image, works on that, and joins the result with what it was given."""

    size: tuple[int, int]
    features: int
    depth: int

    def parts(self):
        wide, half = 2 * self.features, tuple((n + 1) // 2 for n in self.size)
        lost = tuple(1 - n % 2 for n in self.size)  # Sizes 2n - 1 and 2n both halve to n.
        up = jaxnn.ConvTranspose(
            wide, self.features, (3, 3), stride=2, padding=1, output_padding=lost
        )
        return {
            "down": convolve(self.features, wide, stride=2, padding=1),
            "inner": Level(half, wide, self.depth - 1) if self.depth > 1 else convolve(wide, wide),
            "up": up,
            "join": convolve(wide, self.features),
        }

    def call(self, run, x):
        return run("join", jnp.concatenate([x, run("up", run("inner", run("down", x)))], axis=-1))


centres = random.uniform(0, SIZE, (1200, 1, 1, 2))
distances = np.linalg.norm(np.moveaxis(np.indices(SIZE), 0, -1) - centres, axis=-1)
discs = (distances < random.uniform(3, 8, (1200, 1, 1))).astype(int)
images = (discs + random.normal(size=discs.shape))[..., None]
train, (x, y) = jaxnn.split(key, images, discs, fraction=1 / 6)

model = jaxnn.Sequential([convolve(1, 6), Level(SIZE, 6, 2), jaxnn.Dense(6, 2)])
options = {"key": key, "optimizer": optax.adam(0.005), "epochs": args.epochs, "batch_size": 20}
params = jaxnn.fit(model, model.init(key), *train, **options).params
guesses = {"U-Net": jaxnn.predict(model, params, x).argmax(axis=-1), "threshold": x[..., 0] > 0.5}
for name, found in guesses.items():
    print(f"{name}: held-out intersection over union {(found & y).sum() / (found | y).sum():.3f}")
