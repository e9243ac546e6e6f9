import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy.special import softmax

import jaxnn
from jaxnn import parts
from tests.parts.models import IDS, LANGUAGE, Block
from tests.support import close, random_params, sequences

PARAMS = random_params(LANGUAGE)


def block(i):
    return jax.tree.map(lambda a: a[i], PARAMS["blocks"])


def test_values_within_a_repeat_have_an_axis_of_copies():
    y, seen = jax.jit(lambda p: parts.capture(LANGUAGE, p, IDS, [Block, "embed"]))(PARAMS)
    first = Block(4).apply(block(0), PARAMS["embed"]["weight"][IDS])
    close(seen["blocks"], np.stack([first, Block(4).apply(block(1), first)]), atol=1e-5)
    close(seen["embed"], PARAMS["embed"]["weight"][IDS])
    close(y, LANGUAGE.apply(PARAMS, IDS), atol=1e-5)


@pytest.mark.slow
def test_attention_weights_equal_their_formula_and_ignore_padding():
    model = jaxnn.Sequential({"mix": jaxnn.Attention(3, 1)})
    params, x = random_params(model), sequences((5, 2))
    weights = parts.capture(model, params, x, "mix/weights")[1]["mix/weights"]
    q, k = (
        x.values[1, :2] @ p["weight"] + p["bias"] for p in map(params["mix"].get, ["query", "key"])
    )
    assert weights.shape == (2, 1, 6, 6)
    close(weights[1, 0, :2], np.pad(softmax(q @ k.T / 3**0.5, -1), [(0, 0), (0, 4)]), atol=1e-6)


def test_a_patch_by_index_equals_an_edit_of_that_copys_params():
    def patch(value, index):
        return value * (index != 1)

    y, seen = jax.jit(lambda p: parts.capture(LANGUAGE, p, IDS, "down", patch={"down": patch}))(
        PARAMS
    )
    edited = jax.tree.map(np.copy, PARAMS)
    for array in edited["blocks"]["down"].values():
        array[1] = 0
    close(y, LANGUAGE.apply(edited, IDS), atol=1e-5)
    assert seen["blocks/down"][0].any() and not seen["blocks/down"][1].any()


def test_gradients_and_vmap_pass_through_patches():
    model = jaxnn.Sequential({"hidden": jaxnn.Dense(2, 3), "head": jaxnn.Dense(3, 1)})
    params, x = random_params(model), np.ones((1, 2), "f4")

    def output(shift):
        return parts.capture(model, params, x, [], patch={"hidden": lambda h: h + shift[None]})[
            0
        ].sum()

    close(jax.vmap(jax.grad(output))(jnp.eye(3)), np.tile(params["head"]["weight"].T, (3, 1)))
    with pytest.raises(ValueError, match="keep the shape"):
        parts.capture(model, params, x, [], patch={"hidden": lambda h: h[0]})


def test_a_part_that_runs_twice_gives_a_list():
    class Twice(jaxnn.Composite):
        def parts(self):
            return {"each": jaxnn.Dense(1, 1, use_bias=False)}

        def call(self, run, x):
            return run("each", run("each", x))

    seen = parts.capture(Twice(), {"each": {"weight": np.array([[3.0]])}}, [[1.0]], "each")[1]
    assert [value.item() for value in seen["each"]] == [3, 9]
