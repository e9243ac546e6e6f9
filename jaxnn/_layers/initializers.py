"""Weight initializers by name. Models store the name, because equal initializers differ by `==`."""

from jax.nn import initializers

INITIALIZERS: dict[str, initializers.Initializer] = {
    "he_normal": initializers.he_normal(),
    "he_uniform": initializers.he_uniform(),
    "glorot_normal": initializers.glorot_normal(),
    "glorot_uniform": initializers.glorot_uniform(),
    "lecun_normal": initializers.lecun_normal(),
    "small_uniform": initializers.uniform(0.01),
    "small_normal": initializers.normal(0.01),
}
