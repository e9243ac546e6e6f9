"""Sample weights for each pixel or time step, with `augment`, added losses and named terms."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from sklearn.metrics import roc_auc_score

import jaxnn
from tests.support import KEY, close

RANDOM = np.random.default_rng(0)
X = RANDOM.normal(size=(4, 3, 5, 2)).astype("f4")
LABELS = RANDOM.choice([0, 1, 255], size=(4, 3, 5))
KNOWN = LABELS != 255
MODEL, SGD = jaxnn.Dense(2, 2, use_bias=False), optax.sgd(0.5)
PARAMS = {"weight": RANDOM.normal(size=(2, 2)).astype("f4")}


def train(entry, x, y, weights, model=MODEL, **options):
    """Takes one step of SGD, and returns the new weight matrix."""
    options |= {"key": KEY, "epochs": 1}
    if entry == "sweep":
        options |= {"make_optimizer": optax.sgd, "grid": {"learning_rate": [0.5]}}
        return jaxnn.sweep(model, x, y, params=PARAMS, weights=weights, **options).params["weight"][
            0
        ]
    if entry == "fit_batches":
        run = jaxnn.fit_batches(model, PARAMS, [(x, y, weights)], optimizer=SGD, **options)
    else:
        run = jaxnn.fit(model, PARAMS, x, y, weights=weights, optimizer=SGD, **options)
    return run.params["weight"]


def descend(objective):
    return PARAMS["weight"] - 0.5 * jax.grad(objective)(PARAMS["weight"])


def pixel_loss(weight, x, labels, weights):
    losses = -(jax.nn.log_softmax(x @ weight) * jax.nn.one_hot(labels, 2)).sum(-1)
    return (losses * np.float32(weights)).sum() / np.float32(weights).sum()


def dice(logits, labels):
    probs, hot = jax.nn.softmax(logits), jax.nn.one_hot(labels, 2)
    return 1 - 2 * (probs * hot).sum((1, 2, 3)) / (probs + hot).sum((1, 2, 3))


def ce_and_dice(logits, labels):
    return {"ce": jaxnn.softmax_cross_entropy(logits, labels), "dice": dice(logits, labels)}


MOVES = {"flip": lambda a: a[:, :, ::-1], "crop": lambda a: a[:, 1:, 2:]}


@pytest.mark.parametrize("move", MOVES)
@pytest.mark.parametrize("entry", ["fit", "fit_batches", "sweep"])
def test_augment_moves_the_weights_with_the_pixels(entry, move):
    weights, move = KNOWN * np.linspace(1, 2, 5), MOVES[move]
    found = train(entry, X, LABELS, weights, augment=lambda key, *batch: tuple(map(move, batch)))
    close(found, descend(lambda w: pixel_loss(w, *map(move, (X, LABELS, weights)))))


@pytest.mark.parametrize("move", [None, *MOVES])
@pytest.mark.parametrize("loss", [ce_and_dice, jax.jit(ce_and_dice)], ids=["plain", "jit"])
@pytest.mark.slow
def test_a_pixel_term_ignores_its_masked_labels_beside_a_dice_term(loss, move):
    move = MOVES.get(move)
    augment = move and (lambda key, *batch: jax.tree.map(move, batch))
    found = train("fit", X, LABELS, {"ce": KNOWN}, loss=loss, augment=augment, micro_batch_size=2)
    x, y, known = map(move or np.asarray, (X, LABELS, KNOWN))
    close(found, descend(lambda w: pixel_loss(w, x, y, known) + dice(x @ w, y).mean()))


@pytest.mark.parametrize(
    ("augment", "message"),
    [
        (lambda key, x, y: (x, y), r"augment\(key, x, y, weights\)"),
        (lambda key, x, y, weights: (x, y), r"must return \(x, y, weights\)"),
        (lambda key, x, y, weights: (x, y, None), "as one array"),
        (lambda key, x, y, weights: (x[:, 1:], y[:, 1:], weights), r"weights.*shape"),
    ],
)
def test_an_augment_that_leaves_the_weights_behind_raises(augment, message):
    with pytest.raises((TypeError, ValueError), match=message):
        train("fit", X, LABELS, KNOWN, augment=augment)


FACTOR, FACTORS = jnp.float32(0.25), jnp.array([4, 1])


@pytest.mark.parametrize(
    "combine",
    [
        lambda a, b: a + FACTOR * b,
        lambda a, b: a * FACTORS[1] + b / FACTORS[0],
        lambda a, b: a + (1 - 3 * jnp.exp(jnp.log(FACTOR))) * b,
    ],
)
def test_the_factor_of_a_term_may_be_a_jax_scalar(combine):
    def loss(logits, labels):
        a, b = jaxnn.softmax_cross_entropy(logits, labels), logits[..., 0] ** 2
        return {"loss": combine(a, b), "a": a, "b": b}

    expected = descend(
        lambda w: pixel_loss(w, X, LABELS, KNOWN) + ((X @ w)[..., 0] ** 2).mean() / 4
    )
    close(train("fit", X, LABELS, {"a": KNOWN}, loss=loss), expected)


@pytest.mark.slow
def test_the_factor_of_a_term_may_be_differentiated():
    def total(factor):
        def loss(outputs, y):
            a, b = outputs[:, 0], outputs[:, 1]
            return {"loss": a + factor * b, "a": a, "b": b}

        weights = {"b": np.array([1.0, 3.0])}
        x = np.array([[1.0, 2.0], [3.0, 6.0]])
        return jaxnn.evaluate(lambda _, x: x, {}, x, loss=loss, weights=weights)["loss"]

    close(jax.value_and_grad(total)(0.5), (4.5, 5.0))


class Active(jaxnn.Composite):
    """A dense layer that adds the squares of its outputs at the first time step as a loss."""

    axes: tuple[int, ...] = (1,)

    def parts(self):
        return {}

    def init(self, key):
        return PARAMS

    def call(self, run, x):
        is_padded = isinstance(x, jaxnn.Padded)
        y = (x.values if is_padded else x) @ run.params["weight"]
        for axis in self.axes:
            run.add_loss("activity", (y[:, 0] ** 2).sum(axis))
        return jaxnn.Padded(y, x.lengths) if is_padded else y


@pytest.mark.parametrize("is_padded", [False, True])
@pytest.mark.slow
def test_an_added_loss_gets_the_mean_nonzero_weight_of_its_row(is_padded):
    x, y, by_row = X[:, 0], LABELS[:, 0] % 2, np.array([1.0, 4.0, 0.0, 2.0])
    weights = by_row[:, None] * np.array([0.5, 1.5, 0, 1, 1])
    real = np.arange(5) < np.array([2, 3, 4, 5] if is_padded else [5] * 4)[:, None]
    inputs = jaxnn.Padded(x, real.sum(1)) if is_padded else x
    weights = np.where(real, weights, 100)

    def activity(w):
        return (((x[:, 0] @ w) ** 2).sum(1) * by_row).sum() / by_row.sum()

    scores = jaxnn.evaluate(Active(), PARAMS, inputs, y, weights=weights)
    close(scores["activity"], activity(PARAMS["weight"]))
    expected = descend(lambda w: pixel_loss(w, x, y, weights * real) + activity(w))
    close(train("fit", inputs, y, weights, Active()), expected)


@pytest.mark.parametrize("entry", ["fit", "fit_batches"])
@pytest.mark.slow
def test_an_added_loss_trains_alike_with_weights_for_rows_or_for_steps(entry):
    x, y, by_row = X[:, 0], LABELS[:, 0] % 2, np.array([1.0, 4.0, 0.5, 2.0])

    def run(weights):
        options = {"key": KEY, "epochs": 1, "optimizer": optax.sgd(0.1), "micro_batch_size": 1}
        if entry == "fit":
            return jaxnn.fit(Active(), PARAMS, x, y, weights=weights, batch_size=2, **options)
        batches = [(x[i : i + 2], y[i : i + 2], weights[i : i + 2]) for i in (0, 2)]
        return jaxnn.fit_batches(Active(), PARAMS, batches, **options)

    found, expected = run(by_row[:, None] * np.ones(5)), run(by_row)
    close((found.params, found.history), (expected.params, expected.history))


@pytest.mark.parametrize("axes", [(0,), (0, 1)])
def test_an_added_loss_for_each_feature_raises_where_features_equal_rows(axes):
    x, y = X[:2, 0], LABELS[:2, 0] % 2
    with pytest.raises(ValueError, match="'activity' must be a scalar or one value for each row"):
        jaxnn.evaluate(Active(axes), PARAMS, x, y)
    with pytest.raises(ValueError, match="'activity' must be a scalar or one value for each row"):
        train("fit", X[:, 0], LABELS[:, 0] % 2, None, Active(axes), batch_size=2)


def test_a_loss_for_each_feature_raises_where_features_equal_rows():
    with pytest.raises(ValueError, match="one value for each row"):
        jaxnn.evaluate(MODEL, PARAMS, X[:2, 0, 0], loss=lambda outputs, _: outputs.mean(axis=0))


def pixel_accuracy(weight):
    return ((X @ weight).argmax(-1) == LABELS)[KNOWN].mean()


@pytest.mark.parametrize(("loss", "term"), [(ce_and_dice, "ce"), (None, "loss")])
@pytest.mark.slow
def test_a_metric_takes_its_own_weights_beside_those_of_a_term(loss, term):
    weights, options = {term: KNOWN, "accuracy": KNOWN}, {"loss": loss, "metrics": ["accuracy"]}
    run = jaxnn.fit(
        MODEL,
        PARAMS,
        X,
        LABELS,
        weights=weights,
        validation=(X, LABELS, weights),
        key=KEY,
        optimizer=SGD,
        epochs=1,
        **options,
    )
    close(run.history["accuracy"], [pixel_accuracy(PARAMS["weight"])])
    close(run.history["val_accuracy"], [pixel_accuracy(run.params["weight"])])
    close(run.history[term], [pixel_loss(PARAMS["weight"], X, LABELS, KNOWN)])


@pytest.mark.slow
def test_weights_for_a_metric_alone_leave_the_loss_unweighted():
    x, y, chosen = X[:, 0, :, :1].reshape(20, 1), np.arange(20)[:, None] % 2, np.arange(20) % 3 > 0
    model, params = jaxnn.Dense(1, 1, use_bias=False), {"weight": np.ones((1, 1), "f4")}
    options = {"loss": jaxnn.sigmoid_cross_entropy, "metrics": ["roc_auc"]}
    found = jaxnn.evaluate(
        model, params, x, y, weights={"roc_auc": chosen}, batch_size=8, **options
    )
    close(found["loss"], optax.sigmoid_binary_cross_entropy(x, y).mean())
    close(found["roc_auc"], roc_auc_score(y[chosen], x[chosen]))
    options |= {"key": KEY, "epochs": 1, "batch_size": 8, "metrics": ["binary_accuracy"]}
    weighted, plain = (
        jaxnn.fit(model, params, x, y, weights=weights, **options).params["weight"]
        for weights in ({"binary_accuracy": 2.0 * chosen}, None)
    )
    close(weighted, plain)


def test_a_metric_that_meets_an_ignored_label_says_how_to_give_it_weights():
    with pytest.raises(ValueError, match=r"is 255.*add its name to the dict"):
        jaxnn.evaluate(
            MODEL, PARAMS, X, LABELS, loss=ce_and_dice, weights={"ce": KNOWN}, metrics=["accuracy"]
        )


@pytest.mark.slow
def test_an_ignored_label_in_a_loss_that_combines_pixels_names_the_fix():
    def loss(logits, labels):
        return jaxnn.softmax_cross_entropy(logits, labels) + dice(logits, labels)[:, None, None]

    with pytest.raises(FloatingPointError, match="give each term of the loss its own weights"):
        train("fit", X, LABELS, KNOWN, loss=loss)
