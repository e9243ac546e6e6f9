"""Compares the manual's recipes with hand-written loops, and its table of losses with optax.

tests/test_docs.py runs each recipe at full length, and checks the closed-form answers that it
prints. Here a recipe trains for a few steps, so that its params can be compared closely.
"""

import re
from functools import partial
from types import SimpleNamespace

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from optax import losses
from sklearn.metrics import jaccard_score

import jaxnn
from tests.support import KEY, ROOT, close
from tests.test_docs import examples

LEARNING_RATE = 0.02


def run_recipe(name, **changes):
    """Runs a page with SGD and other `changes` to the options of its call of `fit`.

    Returns the page's variables, with `initial_params` and the `batches` that `augment` returned.
    """
    scope, fit = {"__name__": "__main__", "batches": []}, jaxnn.fit

    def changed_fit(model, params, *data, augment=None, **options):
        def record(*arguments):
            batch = augment(*arguments)
            jax.debug.callback(scope["batches"].append, batch, ordered=True)
            return batch

        scope["initial_params"] = params
        options |= {"optimizer": optax.sgd(LEARNING_RATE), "augment": augment and record}
        return fit(model, params, *data, **options | changes)

    page = ROOT / "docs" / "recipes" / name
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(jaxnn, "fit", changed_fit)
        for _, code, _ in examples(page):
            exec(compile(code, str(page), "exec"), scope)
    jax.effects_barrier()
    return SimpleNamespace(**scope)


def sgd_update(params, grads):
    return jax.tree.map(lambda param, grad: param - LEARNING_RATE * grad, params, grads)


def linear(params, x):
    return x @ params["weight"] + params["bias"][None]


@pytest.mark.slow
def test_contrastive_recipe_gives_the_params_and_statistics_of_a_hand_written_loop():
    page = run_recipe("contrastive.md", epochs=2)

    def embed(params, x, statistics=None):
        h = x @ params[0]["weight"]
        statistics = statistics or {"mean": h.mean(axis=0), "var": h.var(axis=0)}
        h = (h - statistics["mean"][None]) / jnp.sqrt(statistics["var"][None] + 1e-5)
        h = jnp.maximum(h * params[1]["scale"][None] + params[1]["bias"][None], 0)
        return linear(params[3], h), statistics

    @jax.jit
    @partial(jax.grad, has_aux=True)
    def gradient(online, target, target_statistics, views):
        queries, batch_statistics = embed(online, views[0])
        keys, _ = embed(target, views[1], target_statistics)
        logits = losses.cosine_similarity(queries[:, None], keys[None]) / 0.2
        return -jnp.diag(jax.nn.log_softmax(logits)).mean(), batch_statistics

    def blend(old, new, rate):
        return jax.tree.map(lambda a, b: (1 - rate) * a + rate * b, old, new)

    online = target = page.initial
    statistics = target_statistics = {"mean": np.zeros(32), "var": np.ones(32)}
    assert len(page.batches) == 2 * (1000 // 128)
    for step, (views, _) in enumerate(page.batches):
        grads, batch_statistics = gradient(online, target, target_statistics, views)
        online = sgd_update(online, grads)
        # `BatchNorm` documents that `fit` caps its momentum at `step / (step + 9)`.
        statistics = blend(statistics, batch_statistics, max(0.1, 9 / (step + 9)))
        target = blend(target, online, 0.05)
        target_statistics = blend(target_statistics, statistics, 0.05)

    close(page.result.params, {"online": online, "target": target}, rtol=1e-4, atol=1e-5)
    close(page.result.state["online"][1], statistics, rtol=1e-4, atol=1e-5)
    close(page.result.state["target"][1], target_statistics, rtol=1e-4, atol=1e-5)


@pytest.fixture(scope="module")
def segmentation():
    return run_recipe("segmentation.md", epochs=1)


@pytest.mark.slow
def test_segmentation_recipe_flips_images_labels_and_weights_together(segmentation):
    originals, flips = segmentation.x.astype(np.float32), []
    for images, labels, weights in segmentation.batches:
        np.testing.assert_array_equal(weights["cross_entropy"], labels != 255)
        for image, image_labels in zip(np.asarray(images), np.asarray(labels), strict=True):
            is_flipped = image_labels[0, -1] == 255  # The first columns are the unlabeled ones.
            columns = slice(None, None, -1 if is_flipped else 1)
            (row,) = np.flatnonzero((originals == image[None, :, columns]).all(axis=(1, 2, 3)))
            np.testing.assert_array_equal(image_labels[:, columns], segmentation.y[row])
            flips.append(is_flipped)
    assert len(flips) == 128
    assert 0.3 < np.mean(flips) < 0.7


@pytest.mark.slow
def test_segmentation_recipe_trains_as_if_the_ignored_pixels_were_cut_out(segmentation):
    @jax.jit
    @jax.grad
    def gradient(params, images, is_labeled_at, labels):
        logits = segmentation.model.apply(params, images)[is_labeled_at].reshape(16, -1, 3)
        one_hot = jax.nn.one_hot(labels.reshape(16, -1), 3)
        probs = jax.nn.softmax(logits)
        dice = (2 * (probs * one_hot).sum(1) + 1) / (probs.sum(1) + one_hot.sum(1) + 1)
        return losses.softmax_cross_entropy(logits, one_hot).mean() + 1 - dice.mean()

    params = segmentation.initial_params
    for images, labels, _ in segmentation.batches:
        indices = np.nonzero(np.asarray(labels) != 255)
        params = sgd_update(params, gradient(params, images, indices, np.asarray(labels)[indices]))
    close(segmentation.result.params, params, rtol=1e-4, atol=1e-5)


@pytest.mark.slow
def test_segmentation_recipe_reports_the_iou_of_scikit_learn(segmentation):
    logits = segmentation.model.apply(segmentation.result.params, segmentation.x_test)
    labels, predicted = segmentation.y_test[:, :, 3:], np.argmax(logits, axis=-1)[:, :, 3:]
    expected = jaccard_score(labels.ravel(), predicted.ravel(), average=None)
    assert expected.min() > 0
    close(segmentation.metrics["class_iou"], expected)


@pytest.mark.slow
def test_annealing_recipe_follows_its_schedule_also_after_resuming(monkeypatch):
    # With constant noise and the whole data set as the batch, no step depends on a random key.
    normal = jax.random.normal

    def constant_for_codes(key, shape, *others):
        return jnp.full(shape, 0.5) if shape == (2048, 2) else normal(key, shape, *others)

    monkeypatch.setattr(jax.random, "normal", constant_for_codes)
    options = {"steps": 20, "report_every": 10, "batch_size": None}
    page = run_recipe("annealing.md", **options)
    options |= {"loss": page.loss, "optimizer": optax.sgd(LEARNING_RATE), "key": KEY}
    resumed = jaxnn.fit(page.model, page.result.train_state, page.x, page.x, **options)

    @jax.jit
    @jax.grad
    def gradient(params, beta):
        encoded = linear(params["encode"], page.x)
        mean, std = encoded[:, :2], jnp.exp(encoded[:, 2:] / 2)
        errors = linear(params["decode"], mean + 0.5 * std) - page.x
        kl = (mean**2 + std**2 - 1) / 2 - jnp.log(std)
        return ((errors**2).sum() / 2 + beta * kl.sum()) / len(page.x)

    params = page.initial_params
    for step in range(40):
        params = sgd_update(params, gradient(params, step / 500))
    close(resumed.params, params, rtol=1e-4, atol=1e-5)


def read_loss_table():
    """Returns the table's last three cells by optax's name. The first of them is bare code."""
    text = (ROOT / "docs" / "optax_losses.md").read_text("utf-8")
    rows = re.findall(r"(?m)^\| `(\w+)`[^|]*\|[^|]+\|[^|]+\| `(.+)` \| (\w+) \| (Yes|No) \|$", text)
    return {name: cells for name, *cells in rows}


TABLE = read_loss_table()


def direct_call(name):
    """Returns example outputs and targets, and a function of the outputs that calls only optax."""
    rng, function = np.random.default_rng(0), getattr(losses, name)
    scores, pixels = rng.normal(size=(6, 4)), rng.normal(size=(6, 5, 5, 3))
    labels, is_on = np.array([0, 1, 3, 0, 1, 3]), rng.integers(2, size=(6, 4)).astype(float)
    distributions = rng.dirichlet(np.ones(4), size=6)
    masks = np.eye(3)[rng.integers(3, size=(6, 5, 5))]

    def unchanged(outputs, targets):
        return outputs, targets, lambda outputs: function(outputs, jnp.asarray(targets))

    match name:
        case "squared_error" | "l2_loss" | "huber_loss" | "log_cosh" | "cosine_distance":
            return unchanged(scores, rng.normal(size=(6, 4)))
        case "sigmoid_binary_cross_entropy" | "sigmoid_focal_loss" | "sparsemax_loss":
            return unchanged(scores, is_on)
        case "hinge_loss" | "perceptron_loss":
            return unchanged(scores, 2 * is_on - 1)
        case "softmax_cross_entropy" | "safe_softmax_cross_entropy" | "poly_loss_cross_entropy":
            return unchanged(scores, distributions)
        case "generalized_kl_divergence" | "convex_kl_divergence" | "ranking_softmax_loss":
            return unchanged(scores, 3 * distributions)
        case "dice_loss" | "multiclass_generalized_dice_loss":
            return unchanged(pixels, masks)
        case "binary_dice_loss":
            return unchanged(pixels[..., :1], masks[..., :1])
        case "cosine_similarity":
            return scores, distributions, lambda s: -function(s, distributions)
        case "smooth_labels":
            smoothed = 0.9 * distributions + 0.1 / 4
            return scores, distributions, lambda s: losses.softmax_cross_entropy(s, smoothed)
        case "make_fenchel_young_loss":  # With `logsumexp`, it is the cross-entropy.
            return scores, distributions, lambda s: losses.softmax_cross_entropy(s, distributions)
        case "kl_divergence" | "kl_divergence_with_log_targets":
            targets = distributions if name == "kl_divergence" else np.log(distributions)
            return scores, targets, lambda s: function(jax.nn.log_softmax(s), targets)
        case "triplet_margin_loss":
            return tuple(rng.normal(size=(3, 6, 4))), None, lambda triplet: function(*triplet)
        case "ctc_loss" | "ctc_loss_with_forward_probs":
            logits = jaxnn.pad([rng.normal(size=(n, 4)) for n in (7, 5, 6, 4, 7, 5)])
            texts = jaxnn.pad([rng.integers(1, 4, size=n) for n in (3, 1, 2, 2, 1, 3)])

            def paddings(sequences):
                time = np.arange(sequences.values.shape[1])
                return (time[None] >= np.asarray(sequences.lengths)[:, None]).astype(float)

            def ctc(s):
                return losses.ctc_loss(s.values, paddings(logits), texts.values, paddings(texts))

            return logits, texts, ctc
        case _:
            return unchanged(scores, labels)


class Project(jaxnn.Composite):
    """Multiplies an array, a `Padded` or each array of a tuple by a matrix."""

    features: int

    def parts(self):
        return {}

    def init(self, key):
        return {"matrix": jnp.eye(self.features)}

    def call(self, run, x):
        return project(run.params["matrix"], x)


def project(matrix, x):
    return tuple(array @ matrix for array in x) if isinstance(x, tuple) else x @ matrix


def test_table_lists_every_loss_of_optax():
    public = {name for name in dir(losses) if not name.startswith("_")}
    assert public - set(TABLE) == set()


@pytest.fixture
def rank_promotion():
    """Allows the broadcasting that the other tests forbid, since optax's Dice losses need it."""
    with jax.numpy_rank_promotion("allow"):
        yield


@pytest.mark.slow
@pytest.mark.usefixtures("rank_promotion")
@pytest.mark.filterwarnings("ignore:.*convex_kl_divergence:DeprecationWarning")
@pytest.mark.parametrize("name", [name for name in TABLE if hasattr(losses, name)])
def test_table_entry_gives_the_loss_and_gradient_of_optax(name):
    code, one_value_per, rows_interact = TABLE[name]
    imports = {"jax": jax, "jnp": jnp, "jaxnn": jaxnn, "losses": losses, "partial": partial}
    loss, (x, y, direct) = eval(code, imports), direct_call(name)
    model = Project(jax.tree.leaves(x)[0].shape[-1])
    params = model.init(KEY)
    objective = jax.value_and_grad(lambda matrix: direct(project(matrix, x)).mean())
    value, grad = jax.jit(objective)(params["matrix"])

    result = jaxnn.fit(model, params, x, y, loss=loss, optimizer=optax.sgd(1.0), epochs=1, key=KEY)
    close(result.history["loss"][0], value, atol=1e-6)
    close(params["matrix"] - result.params["matrix"], grad, rtol=1e-4, atol=1e-5)

    def negate_first_row(array):
        is_float = np.issubdtype(array.dtype, np.floating)
        return np.concatenate([-array[:1], array[1:]]) if is_float else array

    before, after = (
        np.asarray(jax.jit(loss)(a, y)) for a in (x, jax.tree.map(negate_first_row, x))
    )
    assert before.shape == {"row": (6,), "element": (6, 4)}[one_value_per]
    assert np.array_equal(before[1:], after[1:]) == (rows_interact == "No")
