"""Tests the options of `generate` that steer the text: `stop`, `process`, `on_token`, `carry`."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxnn
from tests.generation.test_generate import as_lists
from tests.generation.test_host_loop import in_stages  # noqa: F401
from tests.support import KEY, assert_identical, close, random_params

MODEL = jaxnn.transformer(9, 8, 2, 2)
PARAMS, PROMPTS = random_params(MODEL), [[3, 1, 4], [7]]


def count_up(ids, logits):
    """Masks every logit except that of each row's last id plus one."""
    last = jnp.take_along_axis(ids.values, ids.lengths[:, None] - 1, axis=1)
    return jnp.where(jnp.arange(9)[None] == (last + 1) % 9, logits, -jnp.inf)


def generate(prompts=PROMPTS, **options):
    return as_lists(jaxnn.generate(MODEL, PARAMS, prompts, steps=5, **options))


@pytest.mark.slow
def test_a_stop_of_several_ids_ends_a_row_only_if_all_of_them_were_generated():
    def new_tokens(*stop):
        rows = generate(process=count_up, stop=list(stop))
        return [row[len(prompt) :] for row, prompt in zip(rows, PROMPTS, strict=True)]

    assert new_tokens([6, 7]) == [[5, 6, 7], [8, 0, 1, 2, 3]]
    assert new_tokens([6, 8]) == new_tokens([4, 5]) == [[5, 6, 7, 8, 0], [8, 0, 1, 2, 3]]
    assert new_tokens([0, 1, 2], 6) == [[5, 6], [8, 0, 1, 2]]


@pytest.mark.slow
def test_process_sees_a_changed_closure_and_raises_if_it_allows_no_token():
    wanted = [2]

    def allow_wanted(ids, logits):
        return jnp.where(jnp.arange(9)[None] == wanted[0], logits, -jnp.inf)

    assert generate(process=allow_wanted)[1] == [7, 2, 2, 2, 2, 2]
    wanted[0] = 99
    with pytest.raises(FloatingPointError, match="allows no token"):
        generate(process=allow_wanted)


def test_on_token_ends_the_rows_that_it_marks():
    rows = generate(process=count_up, on_token=lambda ids: ids == 6)
    assert rows == [[3, 1, 4, 5, 6], [7, 8, 0, 1, 2, 3]]
    with pytest.raises(ValueError, match="booleans"):
        generate(process=count_up, on_token=lambda ids: [True])


@pytest.mark.parametrize("is_staged", [False, pytest.param(True, marks=pytest.mark.slow)])
@pytest.mark.slow
def test_a_carry_replaces_the_earlier_text_and_is_not_modified(is_staged, request):
    if is_staged:
        request.getfixturevalue("in_stages")
    before = [[5, 2], [8, 8, 6]]
    logits, carry = jaxnn.advance(MODEL, PARAMS, jaxnn.pad(before), room=12)
    close(logits, MODEL.apply(PARAMS, jaxnn.pad(before)), atol=1e-5)
    original = jax.tree.map(np.array, carry)
    full_texts = generate([a + b for a, b in zip(before, PROMPTS, strict=True)])
    assert generate(carry=carry) == [
        row[len(a) :] for row, a in zip(full_texts, before, strict=True)
    ]
    assert_identical(carry, original)
    with pytest.raises(ValueError, match="room"):
        jaxnn.generate(MODEL, PARAMS, PROMPTS, steps=12, carry=carry)
    with pytest.raises(ValueError, match="a row for each"):
        generate([[1]], carry=carry)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"min_p": 0.1}, "needs key="),
        ({"min_p": 2, "key": KEY}, "min_p"),
        ({"repetition_penalty": 0}, "repetition_penalty"),
        ({"stop": [[1, 9]]}, "stop"),
        ({"prompts": [[9]]}, "9"),
        ({"process": lambda ids, logits: logits[:, :3]}, "the result of process"),
    ],
)
def test_the_error_for_a_bad_option_names_it(options, message):
    with pytest.raises(ValueError, match=message):
        generate(**options)
