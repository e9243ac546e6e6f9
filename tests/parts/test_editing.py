"""Tests the functions of `jaxnn.parts` that find, replace, freeze, unroll and adapt sublayers."""

import jax
import numpy as np
import optax
import pytest

import jaxnn
from jaxnn import parts
from tests.parts.models import CLASSIFIER, IDS, LANGUAGE_MODEL, Block, X, Y
from tests.support import KEY, assert_identical, close, random_params

PARAMS = random_params(LANGUAGE_MODEL)
ADAMW = optax.adamw(0.05, weight_decay=0.5)


def by_path(tree):
    return {
        jax.tree_util.keystr(key_path, simple=True, separator="/"): leaf
        for key_path, leaf in jax.tree.leaves_with_path(tree)
    }


def changed_paths(before, after):
    before, after = by_path(before), by_path(after)
    return {path for path in after if not np.array_equal(before[path], after[path])}


def train(model, params, x=IDS[:, :-1], y=IDS[:, 1:], **options):
    return jaxnn.fit(model, params, x, y, key=KEY, epochs=3, optimizer=ADAMW, **options)


def test_a_named_sequential_has_the_same_order_and_random_numbers_as_a_list():
    layers = [jaxnn.Dense(3, 4), jaxnn.Dropout(0.5), jaxnn.Dense(4, 2)]
    named = jaxnn.Sequential(dict(zip("zya", layers, strict=True)))
    listed = jaxnn.Sequential(layers)
    params = named.init(KEY)
    assert named.layers == listed.layers and named != listed
    assert_identical([params[name] for name in "zya"], listed.init(KEY))
    close(
        jaxnn.apply_training(named, params, X, key=KEY)[0],
        jaxnn.apply_training(listed, listed.init(KEY), X, key=KEY)[0],
    )


@pytest.mark.parametrize(
    ("where", "paths"),
    [
        ("query", ["blocks/attention/query"]),
        ("blocks/*", ["blocks/norm", "blocks/attention", "blocks/up", "blocks/down"]),
        (["head", "embed"], ["embed", "head"]),
        (jaxnn.Attention, ["blocks/attention"]),
        (lambda path, layer: getattr(layer, "out_features", 0) > 4, ["blocks/up", "head"]),
    ],
)
def test_find_returns_the_matching_paths_in_model_order(where, paths):
    assert list(parts.find(LANGUAGE_MODEL, where)) == paths


def test_a_pattern_selects_the_outermost_layer_and_a_class_selects_its_instance():
    assert isinstance(parts.find(LANGUAGE_MODEL, "blocks")["blocks"], jaxnn.Repeat)
    assert parts.find(LANGUAGE_MODEL, Block) == {"blocks": Block(4)}


@pytest.mark.parametrize("function", [parts.find, parts.freeze, parts.mask])
@pytest.mark.parametrize("pattern", ["atention/query", "uery", ["head", "qeury"]])
def test_a_pattern_that_matches_nothing_raises_and_lists_similar_paths(function, pattern):
    with pytest.raises(ValueError, match="blocks/attention/query"):
        function(LANGUAGE_MODEL, pattern)


@pytest.mark.slow
def test_replace_inside_a_repeated_composite_keeps_params_of_unchanged_shape():
    wider = {"up": jaxnn.Dense(4, 9), "down": jaxnn.Dense(9, 4)}
    model, params = LANGUAGE_MODEL, PARAMS
    make = lambda old: wider["up" if old.out_features == 6 else "down"]  # noqa: E731
    model, params, _ = parts.replace(model, params, ["up", "down"], make, key=KEY)
    assert changed_paths(PARAMS, params) == {
        "blocks/up/weight",
        "blocks/up/bias",
        "blocks/down/weight",
    }
    assert params["blocks"]["up"]["weight"].shape == (2, 4, 9)
    assert not np.array_equal(*params["blocks"]["up"]["weight"])
    assert jax.tree.map(np.shape, model.init(KEY)) == jax.tree.map(np.shape, params)
    assert model.apply(params, IDS).shape == (8, 5, 7)
    with pytest.raises(ValueError, match="key"):
        parts.replace(LANGUAGE_MODEL, PARAMS, "head", lambda _: jaxnn.Dense(4, 3))


def test_replace_keeps_running_statistics_of_unchanged_shape():
    state = jax.tree.map(lambda a: a + 3, CLASSIFIER.init_state())
    head = jaxnn.Sequential([jaxnn.Dense(4, 5), jaxnn.BatchNorm(5)])
    params = random_params(CLASSIFIER)
    _, _, new = parts.replace(CLASSIFIER, params, "head", lambda _: head, key=KEY, state=state)
    assert_identical(new, {"body": state["body"], "head": head.init_state()})


@pytest.mark.slow
def test_frozen_arrays_are_unchanged_by_adamw_and_the_rest_train_as_with_a_mask():
    model = parts.freeze(LANGUAGE_MODEL, keep=["head", "up/bias"])
    run = train(model, PARAMS)
    assert changed_paths(PARAMS, run.params) == {"head/weight", "head/bias", "blocks/up/bias"}
    labels = jax.tree.map(str, parts.mask(LANGUAGE_MODEL, ["head", "up/bias"]))
    masked = optax.multi_transform({"True": ADAMW, "False": optax.set_to_zero()}, labels)
    expected = jaxnn.fit(
        LANGUAGE_MODEL, PARAMS, IDS[:, :-1], IDS[:, 1:], key=KEY, epochs=3, optimizer=masked
    )
    close(run.params, expected.params, atol=1e-5)


def test_a_fully_frozen_norm_keeps_its_statistics_and_dropout_stays_on():
    model, state = parts.freeze(CLASSIFIER, ["body", "head/0/scale"]), CLASSIFIER.init_state()
    params = random_params(CLASSIFIER)
    y, new = jaxnn.apply_training(model, params, X, key=KEY, state=state)
    assert {path.split("/")[0] for path in changed_paths(state, new)} == {"head"}
    other, _ = jaxnn.apply_training(model, params, X, key=jax.random.key(1), state=state)
    assert not np.allclose(y, other)


def test_matrices_leave_out_stacked_biases_and_scales():
    model = jaxnn.Ensemble(LANGUAGE_MODEL, 2)
    chosen = by_path(parts.matrices(model))
    assert chosen == {path: path.endswith("weight") for path in by_path(PARAMS)}


@pytest.mark.slow
def test_unroll_gives_the_same_outputs_and_keeps_what_is_frozen():
    model, params, _ = parts.unroll(parts.freeze(LANGUAGE_MODEL, "up"), PARAMS)
    assert list(parts.find(model, "up")) == ["blocks/0/up", "blocks/1/up"]
    close(model.apply(params, IDS), LANGUAGE_MODEL.apply(PARAMS, IDS), atol=1e-5)
    grads = jax.jit(jax.grad(lambda p: model.apply(p, IDS).sum()))(params)
    zero_gradient = {path for path, grad in by_path(grads).items() if not grad.any()}
    assert zero_gradient == {f"blocks/{i}/up/{name}" for i in "01" for name in ("weight", "bias")}


def add_lora_to_query_and_down(**options):
    return parts.add_lora(LANGUAGE_MODEL, PARAMS, ["query", "down"], key=KEY, rank=2, **options)


@pytest.mark.slow
def test_fresh_lora_changes_nothing_and_a_merged_one_equals_its_formula():
    model, params = add_lora_to_query_and_down(alpha=6)
    close(model.apply(params, IDS), LANGUAGE_MODEL.apply(PARAMS, IDS), atol=1e-6)
    params = random_params(model)
    base_model, merged = parts.merge_lora(model, params)
    assert base_model == LANGUAGE_MODEL
    down = params["blocks"]["down"]
    expected = down["weight"] + 3 * np.float64(down["lora_a"]) @ down["lora_b"]
    close(merged["blocks"]["down"]["weight"], expected, atol=1e-6)
    close(model.apply(params, IDS), base_model.apply(merged, IDS), atol=1e-4)


@pytest.mark.slow
def test_an_adapted_model_trains_sweeps_generates_saves_and_loads(tmp_path):
    model, params = add_lora_to_query_and_down(keep="head")
    run = train(model, params, checkpoint=tmp_path / "run")
    names = [f"blocks/{part}/lora_{ab}" for part in ("attention/query", "down") for ab in "ab"]
    assert changed_paths(params, run.params) == {*names, "head/weight", "head/bias"}

    jaxnn.save(tmp_path / "model", model, run.params)
    saved = jaxnn.load(tmp_path / "model", custom_layers=[Block])
    assert saved.model == model
    assert_identical(saved.params, run.params)

    merged = parts.merge_lora(model, run.params)
    texts = [
        jaxnn.generate(*pair, [[1, 2], [3]], steps=5) for pair in [(model, run.params), merged]
    ]
    assert_identical(*texts)

    runs = jaxnn.sweep(
        model, IDS[:, :-1], IDS[:, 1:], key=KEY, repeats=2, epochs=2, make_optimizer=lambda: ADAMW
    )
    assert np.isfinite(runs.history["loss"]).all()


@pytest.mark.slow
@pytest.mark.parametrize("wrap", [jaxnn.LowPrecision, lambda m: jaxnn.Ensemble(m, 2)])
def test_lora_trains_within_wrappers_and_a_tied_transformer(wrap):
    model = wrap(jaxnn.transformer(7, 4, 2, 2))
    model, params = parts.add_lora(model, model.init(KEY), jaxnn.Attention, key=KEY, rank=1)
    updated = changed_paths(params, train(model, params).params)
    assert len(updated) == 8 and all("lora_" in path for path in updated)


def test_add_lora_raises_if_no_adapter_could_train():
    with pytest.raises(ValueError, match="no plain Dense"):
        parts.add_lora(LANGUAGE_MODEL, PARAMS, "norm", key=KEY, rank=1)
    with pytest.raises(ValueError, match="Frozen"):
        parts.add_lora(jaxnn.Frozen(LANGUAGE_MODEL), PARAMS, "up", key=KEY, rank=1)


@pytest.mark.slow
def test_only_the_new_head_of_a_frozen_model_trains():
    model = parts.freeze(CLASSIFIER)
    model, params, state = parts.replace(
        model,
        random_params(model),
        "head/1",
        lambda _: jaxnn.Dense(4, 3),
        key=KEY,
        state=model.init_state(),
    )
    run = train(model, params, X, Y, state=state)
    assert changed_paths(params, run.params) == {"head/1/weight", "head/1/bias"}
    assert_identical(run.state, state)


@pytest.mark.slow
def test_muon_with_the_matrices_mask_orthogonalizes_each_stacked_matrix():
    model = jaxnn.transformer(7, 4, 2, 2)
    axes = optax.contrib.MuonDimensionNumbers(-2, -1)
    dimension_numbers = jax.tree.map(
        lambda is_matrix: axes if is_matrix else None, parts.matrices(model)
    )
    muon = optax.contrib.muon(
        1.0, ns_steps=12, muon_weight_dimension_numbers=lambda _: dimension_numbers
    )
    params = random_params(model)
    run = jaxnn.fit(model, params, IDS[:, :-1], IDS[:, 1:], key=KEY, epochs=1, optimizer=muon)
    updates = by_path(jax.tree.map(np.subtract, run.params, params))
    close(np.linalg.svdvals(updates["2/0/1/value/weight"]), np.ones((2, 4)), atol=0.35)
    assert np.allclose(abs(updates["2/0/0/scale"]), abs(updates["2/0/0/scale"]).max(), rtol=0.05)


@pytest.mark.filterwarnings("error")
def test_merging_float64_numpy_params_gives_no_warning():
    model, params = jaxnn.Dense(1, 1, use_bias=False), {"weight": np.array([[1.0]])}
    model, params = parts.add_lora(model, params, jaxnn.Dense, key=KEY, rank=1)
    params |= {"lora_a": np.array([[2.0]]), "lora_b": np.array([[3.0]])}
    assert parts.merge_lora(model, params)[1]["weight"].tolist() == [[7.0]]
