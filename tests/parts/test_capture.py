"""Tests `parts.capture`, which records and patches the outputs of sublayers."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy.special import softmax

import jaxnn
from jaxnn import parts
from tests.parts.models import IDS, LANGUAGE_MODEL, Block
from tests.support import close, random_params, sequences

PARAMS = random_params(LANGUAGE_MODEL)


def block_params(i):
    return jax.tree.map(lambda a: a[i], PARAMS["blocks"])


def test_values_captured_inside_a_repeat_have_a_leading_block_axis():
    y, captured = jax.jit(lambda p: parts.capture(LANGUAGE_MODEL, p, IDS, [Block, "embed"]))(PARAMS)
    first = Block(4).apply(block_params(0), PARAMS["embed"]["weight"][IDS])
    close(captured["blocks"], np.stack([first, Block(4).apply(block_params(1), first)]), atol=1e-5)
    close(captured["embed"], PARAMS["embed"]["weight"][IDS])
    close(y, LANGUAGE_MODEL.apply(PARAMS, IDS), atol=1e-5)


@pytest.mark.slow
def test_attention_weights_equal_their_formula_and_ignore_padding():
    model = jaxnn.Sequential({"attention": jaxnn.Attention(3, 1)})
    params, x = random_params(model), sequences((5, 2))
    weights = parts.capture(model, params, x, "attention/weights")[1]["attention/weights"]
    query, key = params["attention"]["query"], params["attention"]["key"]
    q = x.values[1, :2] @ query["weight"] + query["bias"]
    k = x.values[1, :2] @ key["weight"] + key["bias"]
    assert weights.shape == (2, 1, 6, 6)
    close(weights[1, 0, :2], np.pad(softmax(q @ k.T / 3**0.5, -1), [(0, 0), (0, 4)]), atol=1e-6)


def test_zeroing_one_block_with_a_patch_equals_zeroing_its_params():
    def patch(value, index):
        return value * (index != 1)

    def run(params):
        return parts.capture(LANGUAGE_MODEL, params, IDS, "down", patch={"down": patch})

    y, captured = jax.jit(run)(PARAMS)
    edited = jax.tree.map(np.copy, PARAMS)
    for array in edited["blocks"]["down"].values():
        array[1] = 0
    close(y, LANGUAGE_MODEL.apply(edited, IDS), atol=1e-5)
    assert captured["blocks/down"][0].any() and not captured["blocks/down"][1].any()


def test_gradients_and_vmap_pass_through_patches():
    model = jaxnn.Sequential({"hidden": jaxnn.Dense(2, 3), "head": jaxnn.Dense(3, 1)})
    params, x = random_params(model), np.ones((1, 2), "f4")

    def output(shift):
        y, _ = parts.capture(model, params, x, [], patch={"hidden": lambda h: h + shift[None]})
        return y.sum()

    close(jax.vmap(jax.grad(output))(jnp.eye(3)), np.tile(params["head"]["weight"].T, (3, 1)))
    with pytest.raises(ValueError, match="keep the shape"):
        parts.capture(model, params, x, [], patch={"hidden": lambda h: h[0]})


def test_a_part_that_runs_twice_gives_a_list():
    class Twice(jaxnn.Composite):
        def parts(self):
            return {"dense": jaxnn.Dense(1, 1, use_bias=False)}

        def call(self, run, x):
            return run("dense", run("dense", x))

    captured = parts.capture(Twice(), {"dense": {"weight": np.array([[3.0]])}}, [[1.0]], "dense")[1]
    assert [value.item() for value in captured["dense"]] == [3, 9]
